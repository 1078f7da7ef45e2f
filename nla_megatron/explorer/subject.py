"""The model that is being read: a text's tokens and vectors, and what it says next."""

import contextlib
import functools
import secrets
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from nla_megatron.errors import InputError
from nla_megatron.evaluation.subject import CONTINUATION_TOKENS
from nla_megatron.explorer.composed import Composed, chats_in
from nla_megatron.explorer.protocol import (
    MAX_CHARACTERS,
    MAX_TOKENS,
    Continue,
    Read,
    Source,
    Steer,
)
from nla_megatron.explorer.recent import Recent
from nla_megatron.explorer.worker import Events, Turns
from nla_megatron.generation.requests import Completion, Decoding
from nla_megatron.generation.vocabulary import BROKEN, Vocabulary
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.results.records import Record
from nla_megatron.results.vectors import Origin, find_outliers, flag_of
from nla_megatron.roles.extractor import Extractor
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource

KEPT = 8
"""Texts whose vectors stay in memory, and as many files. A text's are made again when needed."""


class _Writer(Extractor):
    def write(
        self, ids: list[int], decoding: Decoding, *, continues: bool, shifts: Mapping[int, Tensor]
    ) -> Iterator[tuple[str, str]]:
        """`stream`, with the status of the text so far: only that says who ended it."""
        generator, request = self._steered(ids, shifts, decoding)
        vocabulary = Vocabulary(generator.tokenizer)
        for turn in generator.stream([request], decoding):
            if isinstance(done := turn[0], Completion):
                status = "complete" if done.finish_reason == "stop" else "cut_off"
                yield vocabulary.text(done.answer_ids, continues=continues), status
            else:
                yield vocabulary.text(done, continues=continues).rstrip(BROKEN), "writing"


class Subject:
    def __init__(self, model: ModelSource, layer: int, layout: Layout) -> None:
        self.model, self.layer, self.identity = model, layer, f"{model.checksum}-{layer}"
        self.settings = Origin(model, layer).history["vectors"] | {"id": self.identity}
        self.limit = min(MAX_TOKENS, model.architecture.positions)
        self._extractor = _Writer(model, layer=layer, generates=True, **vars(layout))
        self._files: Recent[str, Tensor] = Recent(KEPT)
        self._next_words: Recent[tuple[int, ...], str] = Recent(KEPT)
        self._read = functools.lru_cache(KEPT)(self._read_afresh)

    def read(self, body: Read) -> tuple[Source, list[Record], int]:
        """Return a record for each token, and the length of the prompt that the model answers."""
        composed = Composed(body, self.model, self.limit)
        ids, pieces = composed.tokens.ids, composed.tokens.pieces()
        positions = torch.tensor(list(pieces))
        norms = self._read(tuple(ids))[positions].norm(dim=1)
        outliers = find_outliers(norms.numpy(), (positions == 0).numpy())
        records: list[Record] = [
            {"row": row, "n_raw_tokens": position + 1, "token": piece} | flag_of(outliers[row])
            for row, (position, piece) in enumerate(pieces.items())
        ]
        return Source(subject=self.identity, ids=ids), records, composed.prompt_length

    def source_of(self, records: Sequence[Record]) -> Source | None:
        """Return the ids that a file's tokens have in this model, if they are a whole text's."""
        pieces = {record.get("n_raw_tokens", 0) - 1: record.get("token") for record in records}
        text = "".join(piece or "" for piece in pieces.values())
        if 0 < len(text) <= MAX_CHARACTERS and len(pieces) == len(records):
            for special in (True, False):  # a text gets the tokenizer's BOS, and a chat does not
                tokens = Tokens.of(self.model.tokenizer, text, special=special)
                if tokens.pieces() == pieces and len(tokens.ids) <= self.limit:
                    return Source(subject=self.identity, ids=tokens.ids)
        return None

    def input_of(self, text: str, saved: Read | None) -> tuple[Read, int | None]:
        """Return what was typed to give this text, and the length of its prompt if it is a chat."""
        for body in [saved] if saved else chats_in(text, self.model.tokenizer):
            with contextlib.suppress(InputError):
                composed = Composed(body, self.model, self.limit)
                # `explain --chat` stops before the tokens that start an answer.
                if body.chat and composed.tokens.text.startswith(text):
                    return body, composed.prompt_length
        return saved or Read(text=text), None

    def keep(self, vectors: Tensor) -> Source:
        """Hold the vectors of a file that this model cannot make again."""
        self._files.put(name := secrets.token_hex(8), vectors)
        return Source(subject=self.identity, file=name)

    def vectors(self, source: Source, places: Sequence[int]) -> Tensor:
        if source.subject != self.identity:
            raise InputError("the server now has another model or block. Read the text again.")
        table = self._read(tuple(source.ids)) if source.ids else self._files.get(source.file or "")
        if table is None:
            raise InputError("the server no longer has this file's vectors. Open the file again.")
        if max(places) >= len(table):
            raise InputError(f"there is no vector {max(places)}: this view has {len(table)}.")
        return table[list(places)]

    def answer(self, body: Continue) -> Events:
        composed, decoding = Composed(body, self.model, self.limit), Decoding(**vars(body.sampling))
        if composed.is_ended:
            raise InputError("the chat already ends with the model's answer. Add a turn of yours.")
        for text, status in self._extractor.write(
            composed.tokens.ids, decoding, continues=not composed.awaits_answer, shifts={}
        ):
            yield {"text": text, "status": status}

    def steer(self, body: Steer, shift: Tensor) -> Events:
        """Continue without `shift`, and with it, from the same seed."""
        if body.source.ids is None:
            raise InputError("steering needs a whole text, and this file holds only vectors.")
        ids = body.source.ids[: body.length]
        decoding = Decoding(seed=secrets.randbits(48), **vars(body.sampling))  # exact in JavaScript
        # In turn, not in one batch, where rounding alone could part two equal prompts.
        for name, shifts in [("original", {}), ("steered", {body.place: shift})]:
            for text, status in self._extractor.write(ids, decoding, continues=True, shifts=shifts):
                yield {name: text, f"{name}_status": status, "seed": decoding.seed}

    def next_words(self, ids: list[int]) -> Turns[str]:
        """Return what `evaluate` takes for the model's prediction. A full context has none."""
        if (text := self._next_words.get(tuple(ids))) is None and len(ids) < self.limit:
            greedy = Decoding(temperature=0, max_new_tokens=CONTINUATION_TOKENS)
            for so_far, _ in self._extractor.write(ids, greedy, continues=True, shifts={}):
                text = so_far
                yield
            self._next_words.put(tuple(ids), text or "")
        return text or ""

    def _read_afresh(self, ids: tuple[int, ...]) -> Tensor:
        return self._extractor.vectors_at([ids], [range(len(ids))])
