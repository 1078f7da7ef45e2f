"""From text to activation vectors, and to what the model says next, steered or not."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.console import say
from nla_megatron.data.chats import Chat, as_chat, is_chat
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.textfiles import is_unicode
from nla_megatron.data.vectors import as_rows
from nla_megatron.errors import InputError
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.generation.engine_tokenizer import EngineTokenizer
from nla_megatron.generation.generator import Generator, check_generates
from nla_megatron.generation.requests import Completion, Decoding, Progress, Request
from nla_megatron.generation.vocabulary import BROKEN, Vocabulary
from nla_megatron.models.forward import Queued, Rows, queue_states_at
from nla_megatron.models.injector import Injector
from nla_megatron.models.splice import spliced_logits
from nla_megatron.prompts.markers import Prompt
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.prompts.tokenizing import render_chat
from nla_megatron.prompts.turns import unwritten
from nla_megatron.roles.entropy import entropies_at
from nla_megatron.roles.role import Role
from nla_megatron.runtime.layout import Layout, LayoutOptions
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import ModelSource, open_model

CONTINUATIONS = 8
"""The most that are written at once. Few, so that their cache leaves the GPU to a verbalizer's."""

EVERYWHERE = "all"
_OPTIONS = EngineOptions(max_requests=CONTINUATIONS)


@dataclass(frozen=True, eq=False)
class Reading:
    """What a model made of a text, for each of its T tokens."""

    tokens: list[str]
    """They join up to the text, but for a BOS. A character of several tokens is in the last."""
    ids: list[int]
    vectors: Tensor
    """`[T, d]`: raw, in float32, on CPU."""


@dataclass
class _Subject:
    model: Model
    generator: Generator | None = None
    without_graphs: Generator | None = None
    """Made when it is first needed: a CUDA graph of a decoding step leaves steering out."""


class Extractor(Role[_Subject]):
    """Blocks 0 to `layer` of a model, whose output at each token is that token's vector.

    Under torchrun, every rank builds one and makes the same calls, and each gets all results.

    Args:
        model: A Hugging Face name or folder, a Megatron checkpoint or a LoRA adapter.
        layer: The block, from 0. The last one is read before the final norm. A list of L blocks
            is read in one pass, and each vector `[d]` is then `[L, d]`.
        generates: Load the whole model, so that it can also `generate` and give `logits`.
        adapter_base: The model under a LoRA adapter, where the one that it records is missing.
        layout: `dtype`, and Megatron's flags for parallelism, as for `Verbalizer`.
    """

    def __init__(
        self,
        model: str | Path | ModelSource,
        *,
        layer: int | Sequence[int],
        generates: bool = False,
        adapter_base: str | Path | None = None,
        **layout: Unpack[LayoutOptions],
    ) -> None:
        self._source = open_model(model, adapter_base)
        self._tokenizer = self._source.tokenizer
        self._layers, self._is_one = np.atleast_1d(layer).tolist(), np.ndim(layer) == 0
        if not self._layers:
            raise InputError("the list of layers is empty. Name at least one block.")
        for block in self._layers:
            self._source.architecture.up_to(block)
        if generates:
            super().__init__(self._load_whole(Layout(**layout)))
        else:
            model = load_model(self._source, Layout(**layout), up_to=max(self._layers))
            super().__init__(_Subject(model))

    def extract(self, text: Prompt, *, add_generation_prompt: bool = False) -> Reading:
        """Return the tokens of a text, or of a chat, and the vector at each.

        Args:
            text: A string is read as it is, after the tokenizer's BOS if it has one. A list of
                `{"role": ..., "content": ...}` goes through the model's chat template.
            add_generation_prompt: End a chat with the tokens that start the model's answer.

        Raises:
            InputError: The text is empty or too long, or the model has no template for a chat.
        """
        tokens = tokens_to_read(self._source, text, add_generation_prompt=add_generation_prompt)
        names = tokens.names(self._tokenizer)
        return Reading(names, tokens.ids, self.vectors_at([tokens.ids], [range(len(names))]))

    def vectors_at(self, ids: Sequence[Any], positions: Sequence[Any]) -> Tensor:
        """Return `[n, d]`: the vectors at chosen positions of many sequences, which are batched.

        Each copy of the model may pass other sequences, so that the copies share a corpus.

        Args:
            ids: Each sequence's token ids: lists, arrays or tensors.
            positions: For each sequence, the positions wanted, from 0.
        """
        return self.queue_vectors_at(ids, positions)()

    def queue_vectors_at(self, ids: Sequence[Any], positions: Sequence[Any]) -> Queued[Tensor]:
        """Give the GPU the work of `vectors_at`, and return a function that waits for its result.

        Any thread may call that function, so one can save vectors while another queues more.
        """
        states = queue_states_at(self._loaded.model, *self._checked(ids, positions), self._layers)
        return (lambda: states()[:, 0]) if self._is_one else states

    def vectors_by_layer(self, ids: Any, position: int, layers: Sequence[int]) -> Tensor:
        """Return `[L, d]`: one token's vector at any blocks, whichever this was made for."""
        self._check_is_whole()
        blocks = _indices(layers, "layers", self._source.architecture.blocks)
        return queue_states_at(self._loaded.model, *self._checked([ids], [[position]]), blocks)()[0]

    def entropies_at(self, ids: Sequence[Any], positions: Sequence[Any]) -> Tensor:
        """Return `[n]`: the entropy of the next token, in nats, where `vectors_at` would read."""
        self._check_is_whole()
        return entropies_at(self._loaded.model, *self._checked(ids, positions))

    def logits(
        self,
        text: Prompt | Sequence[int],
        *,
        replace: Mapping[int, Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> Tensor:
        """Return `[T, V]` in float32 on CPU: the logits of the next token, at each of T tokens.

        Args:
            text: A text or a chat, read as in `extract`, or token ids.
            replace: Vectors `[d]` by position, counted as in `extract`. Each takes the place of
                that token's vector, as it is, and the later blocks read it.

        Raises:
            InputError: As for `extract`, or a position is not in the text, or a vector is bad.
        """
        self._check_is_whole()
        architecture, ids = self._source.architecture, self._ids_of(text, add_generation_prompt)
        if not 0 < len(ids) <= architecture.positions:
            raise InputError(f"give 1 to {architecture.positions} token ids, not {len(ids)}.")
        positions, vectors = self._by_position(replace, "replace", len(ids))
        model, layer = self._loaded.model, self._layers[0]
        logits = spliced_logits(model, ids, layer, positions, torch.tensor(vectors))
        return logits[:, : architecture.vocab_size].cpu().float()

    def generate(
        self,
        prompt: Prompt | Sequence[int],
        *,
        steering: Mapping[Any, Any] | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
    ) -> str:
        """Return how the model goes on from a text or from token ids, or how it answers a chat.

        Args:
            steering: Vectors `[d]` by position, counted as in `extract`. Each is added, as it is,
                to that token's vector. One for `"all"` is added at every position, also those that
                the model writes. The other arguments are as for `Verbalizer.explain`.

        Raises:
            InputError: As for `extract`, or a position is not in the prompt, or a vector is bad.
        """
        *_, text = self.stream(
            prompt,
            steering=steering,
            temperature=temperature,
            top_p=top_p,
            max_new_tokens=max_new_tokens,
            seed=seed,
        )
        return text

    def stream(
        self,
        prompt: Prompt | Sequence[int],
        *,
        steering: Mapping[Any, Any] | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
    ) -> Iterator[str]:
        """`generate`, as the words come: each item is the whole text so far."""
        drafts = self.stream_with_status(
            prompt,
            steering=steering,
            temperature=temperature,
            top_p=top_p,
            max_new_tokens=max_new_tokens,
            seed=seed,
        )
        return (text for text, _ in drafts)

    def stream_with_status(
        self,
        prompt: Prompt | Sequence[int],
        *,
        steering: Mapping[Any, Any] | None = None,
        as_answer: bool = False,
        **sampling: Any,
    ) -> Iterator[tuple[str, str]]:
        """`stream`, with each text's status: writing, and at last complete or cut_off.

        Args:
            as_answer: The token ids are a chat's, and end where the model's answer starts.
        """
        self._check_is_whole()
        decoding, ids = Decoding(**sampling), self._ids_of(prompt, add_generation_prompt=True)
        continues = not (as_answer or is_chat(prompt))
        generator, request = self._steered(ids, steering, decoding)
        vocabulary = Vocabulary(generator.tokenizer)

        def spell(progress: Progress) -> tuple[str, str]:
            if isinstance(progress, Completion):
                status = "complete" if progress.finish_reason == "stop" else "cut_off"
                return vocabulary.text(progress.answer_ids, continues=continues), status
            return vocabulary.text(progress, continues=continues).rstrip(BROKEN), "writing"

        return (spell(turn[0]) for turn in generator.stream([request], decoding))

    def _load_whole(self, layout: Layout) -> _Subject:
        source = self._source
        check_generates(source)
        if not self._is_one:
            raise InputError("generates=True steers at `layer`, so give one block, not a list.")
        tokenizer, model = EngineTokenizer(source), load_model(source, layout)
        site = Sidecar(d_model=source.architecture.width, mode="add", inject_layer=self._layers[0])
        Injector(model, site, steers=True)
        return _Subject(model, Generator(model, tokenizer, _OPTIONS))

    def _check_is_whole(self) -> Generator:
        if (generator := self._loaded.generator) is None:
            raise InputError("this Extractor has only some blocks. Make it with generates=True.")
        return generator

    def _checked(self, ids: Sequence[Any], positions: Sequence[Any]) -> tuple[Rows, Rows]:
        if len(ids) != len(positions):
            raise InputError(f"there are {len(ids)} sequences, but positions for {len(positions)}.")
        architecture = self._source.architecture
        sequences = [_indices(row, "token ids", architecture.vocab_size) for row in ids]
        return sequences, [
            _indices(row, f"sequence {index}'s positions", min(len(tokens), architecture.positions))
            for index, (row, tokens) in enumerate(zip(positions, sequences, strict=True))
        ]

    def _steered(
        self, ids: list[int], steering: Mapping[Any, Any] | None, decoding: Decoding
    ) -> tuple[Generator, Request]:
        generator = self._check_is_whole()
        if not (isinstance(steering, Mapping) and EVERYWHERE in steering):
            positions, vectors = self._by_position(steering, "steer", len(ids))
            return generator, Request(ids, vectors, positions) if positions else Request(ids)
        others = {at: vector for at, vector in steering.items() if at != EVERYWHERE}
        positions, vectors = self._by_position(others, "steer", len(ids))
        length = len(ids) + generator.contract.new_tokens(ids, decoding.max_new_tokens)
        shifts = as_rows([steering[EVERYWHERE]], vectors.shape[1]).repeat(length, 0)
        shifts[positions] += vectors
        subject: _Subject = self._loaded
        if subject.without_graphs is None:
            subject.without_graphs = generator
            if _OPTIONS.has_graphs(subject.model):
                options, tokenizer = (
                    replace(_OPTIONS, cuda_graphs=False),
                    EngineTokenizer(self._source),
                )
                subject.without_graphs = Generator(subject.model, tokenizer, options)
        return subject.without_graphs, Request(ids, shifts, list(range(length)))

    def _ids_of(self, prompt: Any, add_generation_prompt: bool) -> list[int]:
        source = self._source
        if is_chat(prompt) or isinstance(prompt, str):
            return tokens_to_read(source, prompt, add_generation_prompt=add_generation_prompt).ids
        return _indices(prompt, "token ids", source.architecture.vocab_size)

    def _by_position(
        self, given: Mapping[int, Any] | None, verb: str, length: int
    ) -> tuple[list[int], np.ndarray]:
        """Return the positions in rising order, and their vectors."""
        if not isinstance(vectors := {} if given is None else given, Mapping):
            raise InputError(f"to {verb}, you must give each vector's position: {{5: vector}}.")
        positions = sorted(_indices(list(vectors), f"the positions to {verb}", length))
        width = self._source.architecture.width
        return positions, as_rows([vectors[at] for at in positions], width)


def tokens_to_read(
    source: ModelSource,
    text: Prompt,
    *,
    add_generation_prompt: bool = False,
    name: str = "the text",
) -> Tokens:
    """Tokenize a text or a chat for `source`, or say why it cannot read it. Needs no weights."""
    tokenizer = source.tokenizer
    if isinstance(text, str):
        if not text.strip() or not is_unicode(text):
            raise InputError(f"{name} is empty, or is not valid UTF-8.")
        tokens = Tokens.of(tokenizer, text)
    else:
        messages = as_chat(text)
        if not tokenizer.chat_template:
            raise InputError(f"{source.name} has no chat template. Give it plain text.")
        chat = render_chat(tokenizer, messages, add_generation_prompt=add_generation_prompt)
        warn_of_unwritten(source, messages, "the chat")
        tokens = Tokens.of(tokenizer, chat, special=False)
    if (length := len(tokens.ids)) > (limit := source.architecture.positions):
        raise InputError(
            f"{name} has {length} tokens, and {source.name} reads at most {limit}. Shorten it."
        )
    return tokens


def warn_of_unwritten(source: ModelSource, chat: Chat, name: str) -> None:
    for kind in unwritten(source.tokenizer, chat):
        say(f"warning: {name} has {kind}, which {source.name}'s chat template leaves out.")


def _indices(values: Any, name: str, limit: int) -> list[int]:
    array = np.asarray(values.tolist() if isinstance(values, Tensor) else values)
    is_whole = array.ndim == 1 and (array.dtype.kind in "iu" or not array.size)
    if not (is_whole and ((array >= 0) & (array < limit)).all()):
        raise InputError(f"{name} must be a list of whole numbers from 0 to {limit - 1}.")
    return array.tolist()
