"""A corpus that the subject writes itself. Each text starts from a random capitalised word."""

import random
import time
from pathlib import Path

import torch

from nla_megatron.console import progress, without_progress
from nla_megatron.errors import InputError
from nla_megatron.extraction.continuations import text_generator
from nla_megatron.generation.generator import Generator
from nla_megatron.generation.requests import Decoding, Request, independent_seed
from nla_megatron.prompts.tokenizing import Tokenizer
from nla_megatron.runtime.host_threads import one_host_thread
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank
from nla_megatron.training.run_log import write_json_lines
from nla_megatron.weights.model_source import ModelSource

FORMAT_VERSION = 1
TEMPERATURE, TOP_K = 0.9, 40
GPU_SHARD, CPU_SHARD = 4096, 256
ATTEMPTS = 4
"""Where the model ends a text early, that token is drawn again, so many times in all."""


def write_corpus(
    source: ModelSource,
    layout: Layout,
    folder: Path,
    *,
    texts: int,
    tokens: int,
    seed: int,
    seconds: float,
) -> None:
    """Write shards of `texts` in all, or fewer if `seconds` pass. Finished shards are kept."""
    tokenizer, size = source.tokenizer, GPU_SHARD if torch.cuda.is_available() else CPU_SHARD
    # A tokenizer may have added tokens that the model has no embedding for.
    vocabulary = {
        x: t for x, t in tokenizer.get_vocab().items() if t < source.architecture.vocab_size
    }
    start, words = _start_of_a_text(tokenizer, vocabulary), _first_words(tokenizer, vocabulary)
    generator = text_generator(source, layout, tokens + 1)
    end = time.monotonic() + seconds

    def save(shard: Path, written: list[list[int]]) -> bool:
        """Return whether the time is over."""
        spelt = tokenizer.batch_decode(written, skip_special_tokens=True)
        write_json_lines(shard, ({"format_version": FORMAT_VERSION, "text": x} for x in spelt))
        return time.monotonic() > end

    with progress("Writing", texts, "texts") as bar, without_progress(), one_host_thread():
        for first in range(0, texts, size):
            shard, count = folder / f"{first // size:05d}.jsonl", min(size, texts - first)
            if not by_first_rank(shard.exists):
                draw = random.Random(f"words {seed} {first}")
                written = [[*start, draw.choice(words)] for _ in range(count)]
                _continue(generator, written, tokens + len(start), f"{seed} {first}")
                if by_first_rank(lambda: save(shard, written)):  # noqa: B023  (called at once)
                    return
            bar.update(count)


def _continue(generator: Generator, texts: list[list[int]], length: int, seed: str) -> None:
    for attempt in range(ATTEMPTS):
        if not (short := [ids for ids in texts if len(ids) < length]):
            return
        requests = [Request(list(ids), max_new_tokens=length - len(ids)) for ids in short]
        decoding = Decoding(
            temperature=TEMPERATURE, top_k=TOP_K, seed=independent_seed(seed, attempt)
        )
        for ids, answer in zip(short, generator.generate(requests, decoding), strict=True):
            ids.extend(answer.answer_ids)


def _start_of_a_text(tokenizer: Tokenizer, vocabulary: dict[str, int]) -> list[int]:
    """Return the token that came before a document in pretraining, as far as one can tell."""
    if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]:
        return [tokenizer.bos_token_id]
    # A chat model's own BOS and EOS often mark a turn.
    names = "<|endoftext|>", tokenizer.bos_token, tokenizer.eos_token
    return [vocabulary[name] for name in names if name in vocabulary][:1]


def _first_words(tokenizer: Tokenizer, vocabulary: dict[str, int]) -> list[int]:
    special = set(tokenizer.all_special_ids)
    names = {
        token: name.removeprefix("\N{LOWER ONE EIGHTH BLOCK}")  # SentencePiece's space
        for name, token in vocabulary.items()
        if token not in special
    }
    capitalised = [t for t, x in names.items() if x.isascii() and x.isalpha() and x.istitle()]
    words = [token for token in capitalised if len(names[token]) > 2] or capitalised
    if not (words := words or [token for token, name in names.items() if name.isalpha()]):
        raise InputError("the tokenizer has no word to start a text with. Give a CORPUS.")
    return sorted(words)
