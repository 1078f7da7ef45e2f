"""The model that is being read: a text's tokens and vectors, and what it says next."""

import contextlib
import functools
import secrets
from collections.abc import Sequence

import torch
from torch import Tensor

from nla_megatron.auditing import identity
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
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.results.records import Record
from nla_megatron.results.vectors import find_outliers, flag_of
from nla_megatron.roles.extractor import Extractor
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource

KEPT = 8
"""Texts whose vectors stay in memory, and as many files. A text's are made again when needed."""


class Subject:
    def __init__(
        self, model: ModelSource, layer: int, layout: Layout, layers: Sequence[int] = ()
    ) -> None:
        """`layers` are all that the verbalizer reads, if it is one for several."""
        self.model, self.layer, self.settings = model, layer, identity.of_subject(model, layer)
        self.identity: str = self.settings["id"]
        self.layers = sorted(block for block in layers if block < model.architecture.blocks)
        self.limit = min(MAX_TOKENS, model.architecture.positions)
        self._extractor = Extractor(model, layer=layer, generates=True, **vars(layout))
        self._write = self._extractor.stream_with_status
        self._files: Recent[str, Tensor] = Recent(KEPT)
        self._next_words: Recent[tuple[int, ...], str] = Recent(KEPT)
        self._read = functools.lru_cache(KEPT)(self._read_afresh)
        self._read_down = functools.lru_cache(KEPT)(self._read_down_afresh)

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

    def vectors_at(
        self, source: Source, places: Sequence[int], layers: Sequence[int | None]
    ) -> Tensor:
        """Return `vectors`, but each from its own block, if it names one."""
        vectors = self.vectors(source, places)
        for row, (place, layer) in enumerate(zip(places, layers, strict=True)):
            if layer in (None, self.layer):
                continue
            if layer not in self.layers:
                raise InputError(f"the verbalizer does not read block {layer}.")
            if not source.ids:
                raise InputError(
                    "other blocks need a whole text, and this file holds only vectors."
                )
            vectors[row] = self._read_down(tuple(source.ids[: place + 1]))[self.layers.index(layer)]
        return vectors

    def answer(self, body: Continue) -> Events:
        composed = Composed(body, self.model, self.limit)
        if composed.is_ended:
            raise InputError("the chat already ends with the model's answer. Add a turn of yours.")
        ids, sampling = composed.tokens.ids, vars(body.sampling)
        for text, status in self._write(ids, as_answer=composed.awaits_answer, **sampling):
            yield {"text": text, "status": status}

    def steer(self, body: Steer, shift: Tensor) -> Events:
        """Continue without `shift`, and with it, from the same seed."""
        if body.source.ids is None:
            raise InputError("steering needs a whole text, and this file holds only vectors.")
        ids = body.source.ids[: body.length]
        seed = secrets.randbits(48)  # exact in JavaScript
        # In turn, not in one batch, where rounding alone could part two equal prompts.
        for name, shifts in [("original", {}), ("steered", {body.place: shift})]:
            for text, status in self._write(ids, steering=shifts, seed=seed, **vars(body.sampling)):
                yield {name: text, f"{name}_status": status, "seed": seed}

    def next_words(self, ids: list[int]) -> Turns[str]:
        """Return what `evaluate` takes for the model's prediction. A full context has none."""
        if (text := self._next_words.get(tuple(ids))) is None and len(ids) < self.limit:
            for so_far, _ in self._write(ids, temperature=0, max_new_tokens=CONTINUATION_TOKENS):
                text = so_far
                yield
            self._next_words.put(tuple(ids), text or "")
        return text or ""

    def _read_afresh(self, ids: tuple[int, ...]) -> Tensor:
        return self._extractor.vectors_at([ids], [range(len(ids))])

    def _read_down_afresh(self, ids: tuple[int, ...]) -> Tensor:
        return self._extractor.vectors_by_layer(ids, len(ids) - 1, self.layers)
