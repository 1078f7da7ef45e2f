"""A labeller on our own engine."""

import os
import zlib
from collections.abc import Callable
from dataclasses import replace
from itertools import batched, takewhile
from typing import Any

import torch

from nla_megatron.console import is_first_rank
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.generation.encoder_decoder.batch_generator import EncoderDecoderGenerator
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.generation.generator import Generator, check_generates, load_generator
from nla_megatron.generation.requests import Completion, Decoding, Request, seed_of
from nla_megatron.labelling.instruction import CLOSING, OPENING, Reply
from nla_megatron.labelling.labeller import Keep, Prompts
from nla_megatron.prompts.tokenizing import Tokenizer, as_messages, encode_chat
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.memory import release_memory
from nla_megatron.runtime.ranks import by_first_rank, use_layout
from nla_megatron.runtime.replicas import copies
from nla_megatron.weights.model_source import ModelSource

GPU_BATCH, CPU_BATCH = 1024, 128
"""Prompts for each copy of the model at a time, and so the most that it loses to a kill."""


class LocalLabeller:
    """Rank 0 asks, and hands each batch of prompts to the other ranks.

    A small model seldom follows a format, so with `tags` the opening one is written for it, and
    the closing one if it ends its turn. `answer_start` is put in its mouth too.
    """

    def __init__(
        self,
        source: ModelSource,
        layout: Layout,
        decoding: Decoding,
        *,
        tags: bool,
        answer_start: str = "",
    ) -> None:
        check_generates(source)
        if answer_start and source.architecture.is_encoder_decoder:
            raise InputError(f"{source.name} is an encoder-decoder. Drop --answer-start.")
        self.name, self.identity, self.decoding = source.lasting_name, source.checksum, decoding
        self.options = {"answer_start": answer_start} if answer_start else {}
        self._source, self._layout, self._tags = source, layout, tags
        opening = f"{OPENING}\n" if tags and not source.architecture.is_encoder_decoder else ""
        self._turn = UserTurn(source.tokenizer, opening + answer_start)
        self._generator: Generator | EncoderDecoderGenerator | None = None

    def answer(self, prompts: Prompts, keep: Keep) -> None:
        longest = self._turn.most_tokens(max(prompts(), key=lambda prompt: len(prompt.encode())))
        room = min(longest + self.decoding.max_new_tokens, self._source.architecture.positions)
        use_layout(self._layout)
        size = (GPU_BATCH if torch.cuda.is_available() else CPU_BATCH) * copies().size()
        for batch in batched(prompts(), size):
            keep(list(zip(batch, self._replies(*self._tell_ranks((batch, room))), strict=True)))

    def serving(self, work: Callable[[], None]) -> None:
        if is_first_rank():
            work()
            if os.environ.get("WORLD_SIZE", "1") != "1":
                self._tell_ranks(None)
        else:
            while job := self._tell_ranks(None):
                self._replies(*job)
        self._generator = None
        release_memory()

    def _tell_ranks(self, job: Any) -> Any:
        use_layout(self._layout)
        return by_first_rank(lambda: job)

    def _replies(self, prompts: tuple[str, ...], room: int) -> list[Reply]:
        if self._generator is None:
            options = EngineOptions(max_length=room)
            self._generator = load_generator(self._source, self._layout, None, options)
        requests = {prompt: Request(self._turn.encode(prompt)) for prompt in prompts}
        fitting = {prompt: r for prompt, r in requests.items() if len(r.ids) < room}
        # Seeded by what it holds, a batch reads the same after a kill.
        seed = seed_of(self.decoding.seed, zlib.crc32(prompts[0].encode()))
        completions = self._generator.generate(
            list(fitting.values()), replace(self.decoding, seed=seed)
        )
        replies = dict(zip(fitting, map(self._reply, completions), strict=True))
        too_long = Reply(f"the prompt is over the labeller's {room:,} positions.", "refused")
        return [replies.get(prompt, too_long) for prompt in prompts]

    def _reply(self, completion: Completion) -> Reply:
        text = self._source.tokenizer.decode(completion.answer_ids, skip_special_tokens=True)
        if self._tags:
            text = OPENING + text + CLOSING * (completion.finish_reason == "stop")
        return Reply(text, completion.finish_reason)


class UserTurn:
    """Tokenizes a prompt as one turn of a chat, followed by the start of the answer."""

    def __init__(self, tokenizer: Tokenizer, answer_start: str) -> None:
        self._tokenizer = tokenizer
        self._start = tokenizer.encode(answer_start, add_special_tokens=False)
        first, second = self._chat("a"), self._chat("b")
        self._head, self._tail = _shared(first, second), _shared(first[::-1], second[::-1])
        self._spelt = {
            number: tokenizer.encode(
                token.content, add_special_tokens=False, split_special_tokens=True
            )
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special
        }

    def encode(self, prompt: str) -> list[int]:
        """A text from a chat has its template's tokens, which must not end the labeller's turn."""
        ids = self._chat(prompt)
        start, stop = self._head, len(ids) - self._tail
        inside = [piece for token in ids[start:stop] for piece in self._spelt.get(token, [token])]
        return ids[:start] + inside + ids[stop:] + self._start

    def most_tokens(self, prompt: str) -> int:
        """Return a bound for any prompt of as many bytes."""
        return len(self.encode("a")) + len(prompt.encode())

    def _chat(self, prompt: str) -> list[int]:
        return encode_chat(self._tokenizer, as_messages(prompt), Sidecar(thinking=False))


def _shared(first: list[int], second: list[int]) -> int:
    """Return the length of their common start."""
    return len(list(takewhile(bool, map(int.__eq__, first, second))))
