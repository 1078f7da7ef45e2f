"""Which tokens of a document are extracted, what each is labelled, and which side it is on.

Each choice follows from the seed and the document alone, never from its rank or its neighbours.
"""

import random
from dataclasses import dataclass

from nla_megatron.data.documents import Document
from nla_megatron.prompts.templates import unwrap_explanation
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.prompts.tokenizing import Tokenizer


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
