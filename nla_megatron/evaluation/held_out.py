"""The rows that a pair is judged on: vectors, the texts that led to them, and their documents."""

import hashlib
import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from nla_megatron.data.report_file import VectorsRecord
from nla_megatron.data.row_readers import IDS, TEXT
from nla_megatron.data.textfiles import is_unicode
from nla_megatron.errors import InputError
from nla_megatron.evaluation.intervals import FEWEST_DOCUMENTS
from nla_megatron.evaluation.wording import last_tokens, token_spans
from nla_megatron.prompts.tokenizing import Tokenizer
from nla_megatron.results.vectors import FileVectors
from nla_megatron.roles.metrics import Variance, at_norm

POOL = 1000
"""Retrieval looks among at most so many rows. It is also the most work that a kill loses."""


class HeldOut:
    def __init__(self, path: str) -> None:
        self.name, self.vectors = path, FileVectors(path)
        self.data, self.usual = self.vectors.data, ~self.vectors.outliers
        parts = math.ceil(len(self) / POOL)
        self.slices = [range(*pair) for pair in pairwise(_bounds(len(self), parts))]

        numbers: dict[str | int, int] = {}
        checksum, documents, has_text = hashlib.sha256(), [], []
        for row in range(len(self)):
            name, text = self.document_name(row), self.text(row)
            documents.append(numbers.setdefault(row if name is None else name, len(numbers)))
            has_text.append(text is not None)
            checksum.update(ascii((name, text, self.ids(row))).encode())
        self.documents, self.has_text = np.array(documents), np.array(has_text)
        self.has_documents = all(isinstance(name, str) for name in numbers)
        self.checksum = self.vectors.checksum()
        self.key = self.checksum, checksum.hexdigest()
        self._check_is_enough()

    def __len__(self) -> int:
        return len(self.vectors)

    def document_name(self, row: int) -> str | None:
        return None if (name := self.data.value("doc_id", row)) is None else str(name)

    def text(self, row: int) -> str | None:
        """Return what the subject had read, up to and including the vector's token."""
        text = self.data.value(TEXT, row)
        if text is not None and not (isinstance(text, str) and is_unicode(text)):
            raise self.data.error(row, f"its {TEXT} must be text, not {text!r:.40}.")
        return text or None

    def ids(self, row: int) -> list[int] | None:
        ids = self.data.value(IDS, row)
        is_sound = isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)
        if ids is not None and not is_sound:
            raise self.data.error(row, f"its {IDS} must be a list of token ids, not {ids!r:.40}.")
        return ids or None

    def token(self, row: int, tokenizer: Tokenizer) -> str | None:
        """Return the vector's own token, as text."""
        if (text := self.text(row)) is None:
            return None
        ids = self.ids(row)
        piece = tokenizer.decode(ids[-1:]) if ids and ids[-1] < len(tokenizer) else ""
        if piece and text.endswith(piece):
            return piece
        return last_tokens(text, token_spans(tokenizer, text), 1)

    def moments(self, norm: float | None) -> Variance:
        """Return the mean and variance of the vectors at `norm`, without the outliers."""
        variance = Variance()
        for vectors in self.usual_of(self.vectors.take):
            variance.add(at_norm(vectors, norm))
        return variance

    def usual_of(self, take: Callable[[range], Tensor]) -> Iterator[Tensor]:
        """Yield what `take` gives for each slice, without the outliers' rows."""
        for rows in self.slices:
            if self.usual[rows].any():
                yield take(rows)[torch.from_numpy(self.usual[rows])]

    def partners(self, rows: range) -> list[int | None]:
        """Pair each of a slice's rows with one from another document, to see what chance gives."""
        documents = self.documents[rows]
        order = np.argsort(documents, kind="stable")
        partners = np.roll(order, len(rows) // 2)[np.argsort(order)]
        return [
            None if documents[other] == documents[own] else rows[other]
            for own, other in enumerate(partners)
        ]

    def record(self, layer: int) -> VectorsRecord:
        return VectorsRecord(
            data=self.name,
            checksum=self.checksum,
            layer=layer,
            rows=int(self.usual.sum()),
            documents=len(np.unique(self.documents[self.usual])),
            outliers=int((~self.usual).sum()),
        )

    def _check_is_enough(self) -> None:
        if (count := len(np.unique(self.documents[self.usual]))) < FEWEST_DOCUMENTS:
            aside = "" if self.usual.all() else ", once outliers are set aside"
            raise InputError(
                f"{self.name} has vectors from {count} document(s){aside}, and an interval needs "
                f"at least {FEWEST_DOCUMENTS}. Extract more, or use `score` for plain figures."
            )
        if self.moments(1).value is None:
            raise InputError(
                f"the vectors in {self.name} all point one way, so there is nothing to explain."
            )


def _bounds(rows: int, parts: int) -> list[int]:
    """Parts of near-equal size, so that retrieval is about as hard in each."""
    return [rows * part // parts for part in range(parts + 1)]
