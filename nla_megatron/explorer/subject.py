"""The model that is being read: a text's tokens and vectors, and what it says next."""

import functools
import secrets
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nla_megatron.errors import InputError
from nla_megatron.explorer.protocol import (
    MAX_CHARACTERS,
    MAX_TOKENS,
    Continue,
    Read,
    Source,
    Steer,
)
from nla_megatron.explorer.recent import Recent
from nla_megatron.explorer.worker import Events
from nla_megatron.prompts.markers import Prompt
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.results.records import Record
from nla_megatron.roles.extractor import Extractor, tokens_to_read
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource

KEPT = 8
"""Texts whose vectors stay in memory, and as many files. A text's are made again when needed."""


class Subject:
    def __init__(self, model: ModelSource, layer: int, layout: Layout) -> None:
        self.model, self.layer, self.identity = model, layer, f"{model.checksum}-{layer}"
        self.limit = min(MAX_TOKENS, model.architecture.positions)
        self._extractor = Extractor(model, layer=layer, generates=True, **vars(layout))
        self._files: Recent[str, Tensor] = Recent(KEPT)
        self._read = functools.lru_cache(KEPT)(self._read_afresh)

    def read(self, body: Read) -> tuple[Source, list[Record], int]:
        """Return a record for each token, and the length of the prompt that the model answers."""
        prompt = _prompt_of(body)
        tokens = asked = self._tokens_of(prompt)
        if len(prompt) > 1 and _is_answered(prompt):
            asked = self._tokens_of(prompt[:-1])
        self._read(tuple(tokens.ids))  # now, so that the first click need not wait
        records: list[Record] = [
            {"row": row, "n_raw_tokens": position + 1, "token": piece}
            for row, (position, piece) in enumerate(tokens.pieces().items())
        ]
        length = len(asked.ids if tokens.ids[: len(asked.ids)] == asked.ids else tokens.ids)
        return Source(subject=self.identity, ids=tokens.ids), records, length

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
        if _is_answered(prompt := _prompt_of(body)):
            raise InputError("the chat already ends with the model's answer. Add a turn of yours.")
        self._tokens_of(prompt)
        for text in self._extractor.stream(prompt, **vars(body.sampling)):
            yield {"text": text}

    def steer(self, body: Steer, shift: Tensor) -> Events:
        """Continue without `shift`, and with it, from the same seed."""
        if body.source.ids is None:
            raise InputError("steering needs a whole text, and this file holds only vectors.")
        ids, seed = body.source.ids[: body.length], secrets.randbits(62)
        # In turn, not in one batch, where rounding alone could part two equal prompts.
        for name, steering in [("original", None), ("steered", {body.place: shift})]:
            options = {"steering": steering, "seed": seed, **vars(body.sampling)}
            yield from ({name: text} for text in self._extractor.stream(ids, **options))

    def _tokens_of(self, prompt: Prompt) -> Tokens:
        tokens = tokens_to_read(self.model, prompt, add_generation_prompt=not _is_answered(prompt))
        if (count := len(tokens.ids)) > self.limit:
            raise InputError(
                f"the text has {count:,} tokens, and the limit is {self.limit:,}. Shorten it."
            )
        return tokens

    def _read_afresh(self, ids: tuple[int, ...]) -> Tensor:
        return self._extractor.vectors_at([ids], [range(len(ids))])


def _prompt_of(body: Read) -> Any:
    chat = [vars(turn) for turn in body.chat or () if turn.content.strip()]
    if not (chat or body.text.strip()):
        raise InputError("the text is empty. Write something for the model to read.")
    if (size := len(body.text) + sum(len(turn["content"]) for turn in chat)) > MAX_CHARACTERS:
        raise InputError(
            f"the text has {size:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it."
        )
    return chat or body.text


def _is_answered(prompt: Prompt) -> bool:
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"
