"""A text or a chat as the subject reads it: its tokens, and who wrote each."""

import functools
from collections.abc import Iterator
from itertools import accumulate, takewhile

import numpy as np

from nla_megatron.data.documents import Document
from nla_megatron.errors import InputError
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.prompts.tokenizing import Tokenizer, render_chat
from nla_megatron.prompts.turns import answer_starts, message_spans

TEMPLATE = "template"
"""The role of a chat's token that no message wrote."""


class Transcript:
    """Of a document with more than `limit` tokens, the first are kept, so that positions hold."""

    def __init__(
        self, document: Document, tokenizer: Tokenizer, limit: int, *, awaits_answer: bool = False
    ) -> None:
        """With `awaits_answer`, a chat that does not end in an answer gets the prompt for one."""
        self.document, self._tokenizer, chat = document, tokenizer, document.chat
        self._is_open = bool(awaits_answer and chat and chat[-1]["role"] != "assistant")
        text = self._written = document.text
        if chat:
            if not tokenizer.chat_template:
                raise InputError("it is a chat, but the subject has no chat template.")
            text = self._written = render_chat(tokenizer, chat, add_generation_prompt=False)
            if self._is_open:
                text = render_chat(tokenizer, chat, add_generation_prompt=True)
        whole = Tokens.of(tokenizer, text, special=not chat)
        self.unread = max(len(whole.ids) - limit, 0)
        self.tokens = whole.start(limit)

    def __len__(self) -> int:
        return len(self.tokens.ids)

    @functools.cached_property
    def names(self) -> list[str]:
        return self.tokens.names(self._tokenizer)

    @functools.cached_property
    def ends(self) -> list[int]:
        """For each token, how many characters of the text have been read with it."""
        pairs = zip(self.names, self.tokens.added, strict=True)
        return list(accumulate(0 if added else len(name) for name, added in pairs))

    @functools.cached_property
    def roles(self) -> np.ndarray:
        """A token is of the message that wrote its last character. In a plain text, of None."""
        chat = self.document.chat
        roles = np.full(len(self), TEMPLATE if chat else None, object)
        if chat:
            spans = message_spans(self._tokenizer, chat, self._written)
            for span in takewhile(lambda s: s.characters.start < len(self.tokens.text), spans):
                first, stop = map(
                    self._tokens_within, (span.characters.start, span.characters.stop)
                )
                roles[first:stop] = span.role
        return roles

    def prompt_lengths(self) -> Iterator[int]:
        """Yield, for each answer whose whole prompt was read, how many tokens that prompt has."""
        assert self.document.chat is not None
        starts = answer_starts(self._tokenizer, self.document.chat, self._written)
        yield from map(self._tokens_within, takewhile(len(self.tokens.text).__ge__, starts))
        if self._is_open and not self.unread:
            yield len(self)

    @functools.cached_property
    def _stops(self) -> np.ndarray:
        return np.array([stop for _, stop in self.tokens.spans])

    def _tokens_within(self, characters: int) -> int:
        return int(np.searchsorted(self._stops, characters, side="right"))
