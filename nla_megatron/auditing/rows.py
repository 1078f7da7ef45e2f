"""From chosen tokens to rows of explanations. `scan` and `NLA.read` both make theirs here."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch

from nla_megatron.auditing.choice import Choice
from nla_megatron.auditing.models import Models
from nla_megatron.auditing.transcript import Transcript
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.generation.requests import Decoding, check_samples, independent_seed
from nla_megatron.prompts.templates import Explanation
from nla_megatron.roles.metrics import Tally

PLACE = {
    "doc_index": pa.int64(),
    "doc_id": pa.string(),
    "position": pa.int64(),
    "token": pa.string(),
    "text_end": pa.int64(),
    "role": pa.string(),
    "layer": pa.int64(),
}
COLUMNS = (*PLACE, "sample", "explanation", "status", "cosine", VECTOR)

MOST_AT_ONCE = 2**15
"""Explanations in one call, which bounds the memory that one very long transcript takes."""


@dataclass(frozen=True)
class Sampling:
    decoding: Decoding
    samples: int
    seed: int

    def __post_init__(self) -> None:
        check_samples(self.samples, self.decoding)


class Chosen(NamedTuple):
    doc_index: int
    transcript: Transcript
    positions: list[int]


@dataclass(frozen=True)
class Activations:
    """The chosen tokens of some transcripts: the columns of `PLACE`, and a vector for each row."""

    places: pa.Table
    vectors: np.ndarray

    @classmethod
    def read(cls, models: Models, chosen: Sequence[Chosen], choice: Choice) -> Self:
        """Each copy of the models may read other transcripts."""
        ids = [each.transcript.tokens.ids for each in chosen]
        positions = [each.positions for each in chosen]
        if choice.needs_logits:
            entropies = models.subject.entropies_at(ids, positions).split(list(map(len, positions)))
            ranks = (e.argsort(descending=True, stable=True)[: choice.number] for e in entropies)
            positions = [sorted(p[i] for i in r) for p, r in zip(positions, ranks, strict=True)]
        vectors = models.subject.vectors_at(ids, positions)
        if models.minus:
            vectors = vectors - models.minus.vectors_at(ids, positions)
        rows = [
            (index, t.document.id, at, t.names[at], t.ends[at], t.roles[at], models.sources.layer)
            for (index, t, _), wanted in zip(chosen, positions, strict=True)
            for at in wanted
        ]
        columns = dict(zip(PLACE, zip(*rows, strict=True), strict=True))
        return cls(pa.table(columns, pa.schema(PLACE)), vectors.numpy())

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        places = pa.concat_tables([part.places for part in parts])
        return cls(places, np.concatenate([part.vectors for part in parts]))

    def explained(
        self, models: Models, sampling: Sampling, *, with_vectors: bool
    ) -> tuple[pa.Table, Tally]:
        """Return a row for each sample of each token, and their scores if there are any.

        All ranks pass the same, and the copies of the models share the work.
        """
        tokens, samples = np.divmod(
            np.arange(len(self.vectors) * sampling.samples), sampling.samples
        )
        table = self.places.take(tokens).append_column("sample", pa.array(samples))
        names = zip(
            *(table[n].to_pylist() for n in ("doc_index", "position", "sample")), strict=True
        )
        seeds = [independent_seed(sampling.seed, *name) for name in names]
        answers, tally = list[Explanation](), Tally(None)
        for rows in map(list, batched(range(len(table)), MOST_AT_ONCE)):
            vectors = self.vectors[tokens[rows]]
            new = models.verbalizer.explain_with_status(
                vectors, **sampling.decoding.keywords, seed=[seeds[row] for row in rows]
            )
            answers += new
            if models.reconstructor:
                guesses = models.reconstructor.reconstruct([answer.text for answer in new])
                tally.add(guesses, torch.from_numpy(vectors))
        table = table.append_column("explanation", pa.array([answer.text for answer in answers]))
        table = table.append_column("status", pa.array([answer.status for answer in answers]))
        if models.reconstructor:
            table = table.append_column("cosine", pa.array(tally.scores().cosine.numpy()))
        if with_vectors:
            flat, width = pa.array(self.vectors[tokens].ravel()), self.vectors.shape[1]
            table = table.append_column(VECTOR, pa.FixedSizeListArray.from_arrays(flat, width))
        return table, tally
