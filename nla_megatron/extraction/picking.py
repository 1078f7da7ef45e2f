"""Which tokens of a document are extracted, what each is labelled, and which side it is on.

Each choice follows from the seed and the document alone, never from its rank or its neighbours.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from nla_megatron.data.documents import Document
from nla_megatron.data.messages import ROLES
from nla_megatron.data.omissions import left_out_by_template
from nla_megatron.errors import InputError
from nla_megatron.prompts.templates import unwrap_explanation, whitespace_sign
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.prompts.tokenizing import Tokenizer, render_chat
from nla_megatron.prompts.turns import message_spans, unwritten

ARROW = " -> "
"""Stands in a label between the text's end and what comes next."""


def with_continuation(tokenizer: Tokenizer, label: str, ids: Sequence[int]) -> str:
    following = _spelt(tokenizer, ids)
    return label + ARROW + following if following else label


def _spelt(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return text.strip()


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
    roles: tuple[str, ...] | None = None
    """Whose words are drawn from a chat. None is everyone's, and never the template's own."""
    shortest_label: int | None = None
    """Each label then has a random number of tokens, from this up to `label_tokens`."""
    continuation_tokens: int | None = None
    continuation_share: float | None = None
    continuation_from: str | None = None
    """`subject` or `text`. The subject's continuations are added once it has loaded."""
    show_whitespace: bool | None = None

    def continues(self, document: Document, position: int, source: str) -> bool:
        """Whether this row's label gets a continuation from `source`."""
        if self.continuation_from != source:
            return False
        draw = random.Random(f"continues {self.seed} {position} {document.text}")
        return draw.random() < (self.continuation_share or 0)

    def is_held_out(self, document: Document) -> bool:
        # Without ids the text decides, so that copies of a document stay on one side.
        name = document.id if self.id_column else document.text
        return random.Random(f"side {self.seed} {name}").random() < self.held_out

    def pick(self, tokenizer: Tokenizer, document: Document) -> tuple[Tokens, dict[int, str]]:
        """Return the document's tokens, and the label of each chosen position in order."""
        tokens, is_wanted = self._read(tokenizer, document)
        special = set(tokenizer.all_special_ids)
        candidates = [
            position
            for position in range(self.min_context - 1, min(len(tokens.ids), self.max_context))
            if tokens.ids[position] not in special
            and is_wanted(position)
            and (not self.whole_words or tokens.is_whole_word(position))
        ]
        if self.positions_per_document is not None:
            random.Random(f"positions {self.seed} {document.text}").shuffle(candidates)
        labels: dict[int, str] = {}
        lengths = random.Random(f"lengths {self.seed} {document.text}")
        while candidates and len(labels) < (self.positions_per_document or 1):
            position = candidates.pop()
            length = lengths.randint(self.shortest_label or self.label_tokens, self.label_tokens)
            if label := self._label(tokenizer, document, tokens, position, length):
                labels[position] = label
        return tokens, dict(sorted(labels.items()))

    def omissions(
        self, tokenizer: Tokenizer, document: Document, tokens: Tokens, rows: int
    ) -> Iterator[str]:
        """Say what of a document was left out, given what `pick` made of it."""
        if document.chat:
            for kind in unwritten(tokenizer, document.chat):
                yield left_out_by_template(kind)
        if len(tokens.ids) >= self.max_context:
            yield f"reach --max-context {self.max_context}, and no more of them is read"
        if rows:
            return
        if len(tokens.ids) < self.min_context:
            yield f"gave no row, being shorter than --min-context {self.min_context}"
        else:
            whose = f" of --roles {','.join(self.roles)}" if self.roles else ""
            yield (
                f"gave no row, having no {'whole word' if self.whole_words else 'token'}{whose} "
                f"with {self.min_context} to {self.max_context} tokens of context"
            )

    def _read(
        self, tokenizer: Tokenizer, document: Document
    ) -> tuple[Tokens, Callable[[int], bool]]:
        """Return the tokens that can be used, and a test of whether a position is of `roles`."""
        text, chat, last = document.text, document.chat, self.positions_per_document is None
        if chat is None and self.roles:
            raise InputError(f"{document.id} is not a chat, so it has no roles. Drop --roles.")
        if chat is not None:
            if not tokenizer.chat_template:
                raise InputError(f"{document.id} is a chat, but the model has no chat template.")
            text = render_chat(tokenizer, chat, add_generation_prompt=False)
        # One more than is used, since a word is whole only by the token after it.
        tokens = Tokens.at_one_end(
            tokenizer, text, self.max_context + 1, last=last, special=not chat
        )
        if last:
            if chat and text.startswith(tokenizer.bos_token or "\0"):  # which the template wrote
                tokens = replace(
                    tokens,
                    ids=[tokenizer.bos_token_id, *tokens.ids[1:]],
                    added=[1, *tokens.added[1:]],
                )
            tokens = tokens.ending(self.max_context)
        if chat is None:
            return tokens, lambda position: True

        offset = len(text) - len(tokens.text) if last else 0
        turns = takewhile(
            lambda turn: turn.characters.start < offset + len(tokens.text),
            message_spans(tokenizer, chat, text),
        )
        spans = [turn.characters for turn in turns if turn.role in (self.roles or ROLES)]
        return tokens, lambda position: any(
            offset + tokens.spans[position][1] - 1 in span for span in spans
        )

    def _label(
        self, tokenizer: Tokenizer, document: Document, tokens: Tokens, position: int, length: int
    ) -> str:
        if document.label is not None:
            return unwrap_explanation(document.label)
        ids, end = tokens.ids, position + 1
        label = _spelt(tokenizer, ids[:end][-length:][:: -1 if self.nearest_first else 1])
        if label and self.show_whitespace:
            label += whitespace_sign(tokens.text[: tokens.spans[position][1]])
        if label and self.continues(document, position, "text"):
            return with_continuation(tokenizer, label, ids[end:][: self.continuation_tokens])
        return label
