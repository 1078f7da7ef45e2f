"""Which tokens of a document are extracted, what each is labelled, and which side it is on.

Each choice follows from the seed and the document alone, never from its rank or its neighbours.
"""

import random
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

from nla_megatron.formats.prompts import Tokenizer, unwrap_explanation
from nla_megatron.formats.texts import Document

_WORD = re.compile(r"\b[^\W\d_]+\b")


@dataclass(frozen=True)
class Tokens:
    """A text as a model reads it."""

    text: str
    ids: list[int]
    spans: list[tuple[int, int]]
    """Each token's characters in `text`. Tokens that split a character all span it."""
    added: list[int]
    """1 for a token that the tokenizer put in, such as BOS."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, text: str) -> Self:
        found = tokenizer(
            text, return_offsets_mapping=True, return_special_tokens_mask=True, verbose=False
        )
        columns = [found[key] for key in ("input_ids", "offset_mapping", "special_tokens_mask")]
        doubled = found["input_ids"][:2] == [tokenizer.bos_token_id] * 2
        return cls(text, *(column[doubled:] for column in columns))

    def ending(self, length: int) -> Self:
        """Return the BOS, if there is one, and the last tokens: `length` in all."""
        if len(self.ids) <= length:
            return self
        head = min(self.added[0], length - 1)
        ids, spans, added = (
            self.ids[:head] + self.ids[head - length :],
            self.spans[:head] + self.spans[head - length :],
            self.added[:head] + self.added[head - length :],
        )
        cut = spans[head][0]
        spans = [(max(start - cut, 0), max(stop - cut, 0)) for start, stop in spans]
        return type(self)(self.text[cut:], ids, spans, added)

    def pieces(self) -> dict[int, str]:
        """Cut the text at its tokens, by position. A split character goes to its last token."""
        own = [position for position, added in enumerate(self.added) if not added]
        cuts = (min(self.spans[a][1], self.spans[b][0]) for a, b in pairwise(own))
        bounds = pairwise(accumulate([0, *cuts, len(self.text)], max))
        return {position: self.text[a:b] for position, (a, b) in zip(own, bounds, strict=False)}

    def is_whole_word(self, position: int) -> bool:
        start, stop = self.spans[position]
        start = stop - len(self.text[start:stop].lstrip())
        word = _WORD.match(self.text, start)
        neighbours = self.spans[max(position - 1, 0) : position + 2]
        shares_it = sum(a < stop and start < b for a, b in neighbours) > 1
        return word is not None and word.end() == stop and not shares_it


@dataclass(frozen=True, kw_only=True)
class Picking:
    """The fields are named as `extract`'s flags."""

    positions_per_document: int | None
    """None takes the last token alone: a label from a column describes the whole text."""
    min_context: int
    max_context: int
    whole_words: bool
    label_tokens: int
    nearest_first: bool
    held_out: float
    id_column: str | None
    seed: int

    def is_held_out(self, document: Document) -> bool:
        # Without ids the text decides, so that copies of a document stay on one side.
        name = document.id if self.id_column else document.text
        return random.Random(f"side {self.seed} {name}").random() < self.held_out

    def pick(self, tokenizer: Tokenizer, document: Document) -> tuple[Tokens, dict[int, str]]:
        """Return the document's tokens, and the label of each chosen position in order."""
        tokens = Tokens.of(tokenizer, document.text)
        if self.positions_per_document is None:
            tokens = tokens.ending(self.max_context)
        special = set(tokenizer.all_special_ids)
        candidates = [
            position
            for position in range(self.min_context - 1, min(len(tokens.ids), self.max_context))
            if tokens.ids[position] not in special
            and (not self.whole_words or tokens.is_whole_word(position))
        ]
        if self.positions_per_document is not None:
            random.Random(f"positions {self.seed} {document.text}").shuffle(candidates)
        labels: dict[int, str] = {}
        while candidates and len(labels) < (self.positions_per_document or 1):
            position = candidates.pop()
            if label := self._label(tokenizer, document, tokens.ids[: position + 1]):
                labels[position] = label
        return tokens, dict(sorted(labels.items()))

    def _label(self, tokenizer: Tokenizer, document: Document, context: list[int]) -> str:
        if document.label is not None:
            return unwrap_explanation(document.label)
        ids = context[-self.label_tokens :][:: -1 if self.nearest_first else 1]
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text.strip()
