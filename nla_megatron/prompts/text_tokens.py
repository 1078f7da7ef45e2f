"""A text's tokens, and which of its characters each one is."""

import re
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

from nla_megatron.prompts.tokenizing import Tokenizer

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
    def of(cls, tokenizer: Tokenizer, text: str, *, special: bool = True) -> Self:
        """With `special`, the tokenizer adds its own tokens, but never a second BOS."""
        found = tokenizer(
            text,
            add_special_tokens=special,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            verbose=False,
        )
        columns = [found[key] for key in ("input_ids", "offset_mapping", "special_tokens_mask")]
        doubled = special and found["input_ids"][:2] == [tokenizer.bos_token_id] * 2
        return cls(text, *(column[doubled:] for column in columns))

    @classmethod
    def at_one_end(
        cls, tokenizer: Tokenizer, text: str, count: int, *, last: bool, special: bool = True
    ) -> Self:
        """Tokenize enough of a text for its first, or `last`, `count` tokens to be right.

        Tokens near a cut differ from the whole text's, so the piece doubles until two agree.
        """
        size, earlier = 4 * count + 256, None
        while True:
            piece = text[-size:] if last else text[:size]
            tokens = cls.of(tokenizer, piece, special=special)
            wanted = tokens.ids[-count:] if last else tokens.ids[:count]
            if size >= len(text) or (len(tokens.ids) > count and wanted == earlier):
                return tokens
            # By no multiple of 2 or 3, or both cuts of a long run of digits or spaces would agree.
            size, earlier = size + size // 6 * 6 + 1, wanted

    def start(self, length: int) -> Self:
        """Return the first tokens, and the text that they cover."""
        if len(self.ids) <= length:
            return self
        text = self.text[: min(self.spans[length - 1][1], self.spans[length][0] or len(self.text))]
        return type(self)(text, self.ids[:length], self.spans[:length], self.added[:length])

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

    def names(self, tokenizer: Tokenizer) -> list[str]:
        """Return each token's piece, or if the tokenizer added it, its own text."""
        pieces = self.pieces()
        return [
            pieces[at] if at in pieces else tokenizer.decode([i]) for at, i in enumerate(self.ids)
        ]

    def is_whole_word(self, position: int) -> bool:
        start, stop = self.spans[position]
        start = stop - len(self.text[start:stop].lstrip())
        word = _WORD.match(self.text, start)
        neighbours = self.spans[max(position - 1, 0) : position + 2]
        shares_it = sum(a < stop and start < b for a, b in neighbours) > 1
        return word is not None and word.end() == stop and not shares_it
