"""What the subject does with a reconstruction in place of its own vector, and what it says next."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.data.report_file import ModelRecord
from nla_megatron.errors import InputError
from nla_megatron.evaluation.explanations import Explanations
from nla_megatron.evaluation.held_out import HeldOut
from nla_megatron.evaluation.reconstructing import READINGS, Reconstructing
from nla_megatron.evaluation.wording import details_of
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.generation.engine_tokenizer import EngineTokenizer
from nla_megatron.generation.generator import Generator, check_generates
from nla_megatron.generation.requests import Decoding, Request
from nla_megatron.generation.vocabulary import Vocabulary
from nla_megatron.models.splice import divergences
from nla_megatron.prompts.tokenizing import encode_texts
from nla_megatron.results.parts import Parts
from nla_megatron.results.vectors import check_width
from nla_megatron.roles.extractor import Extractor
from nla_megatron.roles.metrics import at_norm
from nla_megatron.roles.role import Role
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank
from nla_megatron.runtime.replicas import copies, share_out
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import ModelSource

CANDIDATES = (*READINGS, "mean_", "true_")
CONTINUATION_TOKENS = 32
TRIAL_ROWS = 16

TOLERANCE = 0.05
"""A vector that is extracted again counts as the same if it is within this share of the variance.
That leaves room for another precision, but not for another token or model."""


class Splices(TypedDict):
    kl: Tensor
    """`[n, 6]`, in the order of `CANDIDATES`. NaN where the text does not give the row's vector."""
    continuations: dict[int, str]
    """By row, for those whose explanation has a detail that the text lacks."""


@dataclass
class _Loaded:
    model: Model
    generator: Generator | None = None


class _Whole(Role[_Loaded]):
    """The subject with all its blocks, and an engine once one is needed."""

    def __init__(self, source: ModelSource, layout: Layout, longest: int) -> None:
        self._tokenizer, self._options = EngineTokenizer(source), EngineOptions(max_length=longest)
        super().__init__(_Loaded(load_model(source, layout)))

    def divergences(
        self, texts: Sequence[list[int]], layer: int, candidates: Tensor
    ) -> list[Tensor]:
        """Return what `splice.divergences` does, with the model's copies sharing the work."""

        def work(rows: Sequence[int]) -> tuple[Tensor, Tensor]:
            return divergences(
                self._loaded.model, [texts[r] for r in rows], layer, candidates[list(rows)]
            )

        jobs = batched(range(len(texts)), math.ceil(len(texts) / copies().size()))
        return [torch.cat(found) for found in zip(*share_out(work, jobs), strict=True)]

    def continuations(self, texts: Sequence[list[int]]) -> list[str]:
        if not texts:
            return []
        held: _Loaded = self._loaded
        held.generator = held.generator or Generator(held.model, self._tokenizer, self._options)
        decoding = Decoding(temperature=0, max_new_tokens=CONTINUATION_TOKENS)
        answers = held.generator.generate(list(map(Request, texts)), decoding)
        vocabulary = Vocabulary(self._tokenizer)
        return [vocabulary.text(answer.answer_ids, continues=True) for answer in answers]


class Subject:
    """The model that the vectors came from, which is in memory only during a call."""

    def __init__(self, source: ModelSource, layer: int, held_out: HeldOut, layout: Layout) -> None:
        check_generates(source)
        check_width(held_out.vectors, source)
        source.architecture.up_to(layer)
        self._source, self._layer, self._held_out, self._layout = source, layer, held_out, layout
        self.model = ModelRecord(model=source.lasting_name, checksum=source.checksum)
        self._directions = held_out.moments(1)

    def check_made_the_vectors(self) -> None:
        """Extract a few again, to refuse another subject's vectors before the long work."""
        rows = np.flatnonzero(self._held_out.has_text & self._held_out.usual).tolist()
        rows = rows[:: math.ceil(len(rows) / TRIAL_ROWS)]
        texts, same = self._readable(rows), 0
        with Extractor(self._source, layer=self._layer, **vars(self._layout)) as extractor:
            if texts:
                ends = [[len(ids) - 1] for ids in texts.values()]
                own = extractor.vectors_at(list(texts.values()), ends)
                same = int(self._are_same(own, list(texts)).sum())
        self._check_most_agree(same, len(rows))

    def make(
        self, explanations: Explanations, reconstructing: Reconstructing, output: Path
    ) -> None:
        key = ("splices", self.model.checksum, reconstructing.parts.key)
        self.parts = Parts[Splices](self._held_out.slices, output, key)

        def work(model: _Whole, rows: range) -> Splices:
            texts = self._readable(rows)
            vectors = reconstructing.parts.on_every_rank(rows)["vectors"]
            doubtful = by_first_rank(lambda: self._doubtful(explanations, rows, texts))
            return {
                "kl": self._splice(model, rows, texts, vectors),
                "continuations": dict(
                    zip(doubtful, model.continuations([texts[r] for r in doubtful]), strict=True)
                ),
            }

        self.parts.make("Splicing", lambda: _Whole(self._source, self._layout, self._longest), work)

    def _splice(
        self, model: _Whole, rows: range, texts: dict[int, list[int]], reconstructions: Tensor
    ) -> Tensor:
        kl = torch.full((len(rows), len(CANDIDATES)), torch.nan)
        if texts:
            places = torch.tensor(list(texts)) - rows.start
            true = self._held_out.vectors.take(list(texts))[:, None]
            mean = self._directions.mean.float().expand_as(true)
            directions = at_norm(torch.cat([reconstructions[places], mean], 1), 1)
            candidates = torch.cat([directions.float() * true.norm(dim=-1, keepdim=True), true], 1)
            found, own = model.divergences(list(texts.values()), self._layer, candidates)
            same = self._are_same(own, list(texts))
            kl[places[same]] = found[same]
        if (count := int(self._held_out.has_text[rows].sum())) >= TRIAL_ROWS:
            self._check_most_agree(int(kl[:, 0].isfinite().sum()), count)
        return kl

    def _doubtful(
        self, explanations: Explanations, rows: range, texts: dict[int, list[int]]
    ) -> list[int]:
        def is_doubtful(row: int, explanation: str) -> bool:
            details = details_of(explanation, self._held_out.text(row) or "")
            return any(detail.verdict == "unsupported" for detail in details)

        return [
            row
            for row, explained in zip(rows, explanations[rows], strict=True)
            if row in texts and len(texts[row]) < self._longest and is_doubtful(row, explained.text)
        ]

    def _readable(self, rows: Sequence[int]) -> dict[int, list[int]]:
        """Return the token ids of those rows that the subject can have read."""
        architecture = self._source.architecture
        return {
            row: ids
            for row in rows
            if (ids := self._ids(row))
            and len(ids) <= architecture.positions
            and max(ids) < architecture.vocab_size
        }

    def _ids(self, row: int) -> list[int] | None:
        if (text := self._held_out.text(row)) is None:
            return None
        if ids := self._held_out.ids(row):
            return ids
        # A plain text was read after the tokenizer's BOS, and a chat as its template wrote it.
        plain, chat = (
            encode_texts(self._source.tokenizer, [text], special=special)[0]
            for special in (True, False)
        )
        return chat if len(chat) == self._held_out.data.value("n_raw_tokens", row) else plain

    @functools.cached_property
    def _longest(self) -> int:
        longest = max(len(self._ids(row) or ()) for row in range(len(self._held_out)))
        return min(longest + CONTINUATION_TOKENS, self._source.architecture.positions)

    def _are_same(self, own: Tensor, rows: Sequence[int]) -> Tensor:
        errors = (at_norm(own, 1) - at_norm(self._held_out.vectors.take(rows), 1)).square().mean(1)
        return errors <= TOLERANCE * (self._directions.value or 0)

    def _check_most_agree(self, same: int, tried: int) -> None:
        if 2 * same < tried:
            raise InputError(
                f"the vectors in {self._held_out.name} are not those of block {self._layer} of "
                f"{self._source.name}: it gives the same vector for {same:,} of {tried:,} texts. "
                "Extract vectors from the model that the pair reads, or correct --base-model."
            )
