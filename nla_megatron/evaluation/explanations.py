"""The explanations that are judged: those that a verbalizer writes, or those in the data file."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nla_megatron.data.precedence import Overrides
from nla_megatron.data.report_file import ModelRecord
from nla_megatron.evaluation.held_out import HeldOut
from nla_megatron.explaining.explain import (
    load_verbalizer,
    settings_of,
    verbalize,
    verbalizer_sidecar,
)
from nla_megatron.explaining.score import check_explanations, column_of_explanations, status_of
from nla_megatron.generation.requests import Decoding, seed_of
from nla_megatron.prompts.templates import ar_prompt, unwrap_explanation
from nla_megatron.results.parts import Parts
from nla_megatron.roles.reconstructor import Reader
from nla_megatron.roles.verbalizer import Verbalizer
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource

SAMPLES = 2


class Explained(NamedTuple):
    text: str
    status: str
    samples: list[str]
    """Other explanations of the same vector, drawn at random. A file has none."""
    misled: str | None = None
    """What a verbalizer for several layers writes when it is told the wrong one."""


@dataclass(frozen=True)
class VerbalizerChoice:
    source: ModelSource
    overrides: Overrides
    decoding: Decoding


class Written:
    """By a verbalizer, which is checked now and in memory only during `make`."""

    def __init__(
        self, choice: VerbalizerChoice, held_out: HeldOut, output: Path, layout: Layout
    ) -> None:
        source = choice.source.at_layer(held_out.vectors.layer)
        self._choice, self._held_out, self._layout = (
            replace(choice, source=source),
            held_out,
            layout,
        )
        sidecar = verbalizer_sidecar(source, choice.overrides)
        settings = settings_of(sidecar, choice.decoding, layout)
        self._wrong_layer = sidecar.farthest_layer
        self.model: ModelRecord | None = ModelRecord(
            model=source.lasting_name, checksum=source.checksum, settings=settings
        )
        key = ("explanations", source.checksum, held_out.checksum, settings, self._wrong_layer)
        self._parts = Parts[list[tuple]](held_out.slices, output, key)
        self.key = self._parts.key

    def make(self) -> None:
        load = partial(load_verbalizer, self._choice.source, self._choice.overrides, self._layout)
        self._parts.make("Explaining", load, self._explain)

    def __getitem__(self, rows: range) -> list[Explained]:
        """On rank 0."""
        return [Explained(*row) for row in self._parts[rows]]

    def _explain(self, verbalizer: Verbalizer, rows: range) -> list[tuple]:
        decoding = self._choice.decoding
        # Far apart, since row i draws from seed + i, and shared draws would inflate agreement.
        seeds = (seed_of(((decoding.seed or 0) * SAMPLES + n + 1) << 32, 0) for n in range(SAMPLES))
        sampled = (replace(decoding, temperature=decoding.temperature or 1, seed=s) for s in seeds)
        write = partial(verbalize, self._held_out.vectors, verbalizer=verbalizer, rows=rows)
        answers = zip(*map(write, (decoding, *sampled)), strict=True)
        found: list[tuple] = [(*own, [text for text, _ in others]) for own, *others in answers]
        if self._wrong_layer is None:
            return found
        misled = write(decoding, layer=self._wrong_layer)
        return [(*row, text) for row, (text, _) in zip(found, misled, strict=True)]


class Stored:
    """In the data file, as `score` reads them."""

    model = None

    def __init__(self, held_out: HeldOut, reader: Reader) -> None:
        self._data, self._column = held_out.data, column_of_explanations(held_out.data)
        self._before, _, self._after = ar_prompt("\0", reader.sidecar).partition("\0")
        check_explanations(self._data, self._column, reader)
        checksum = hashlib.sha256()
        for rows in held_out.slices:
            checksum.update(ascii(self[rows]).encode())
        self.key = checksum.hexdigest()

    def make(self) -> None:
        """They are there already."""

    def __getitem__(self, rows: range) -> list[Explained]:
        texts = map(self._text, rows)
        return [
            Explained(text, status_of(self._data, row, text), [])
            for row, text in zip(rows, texts, strict=True)
        ]

    def _text(self, row: int) -> str:
        text = self._data.value(self._column, row)
        if self._column != "prompt":
            return unwrap_explanation(text)
        if not (text.startswith(self._before) and text.endswith(self._after)):
            cause = "its prompt is not in this reconstructor's template. Give the av_sft file."
            raise self._data.error(row, cause)
        return text.removeprefix(self._before).removesuffix(self._after).strip()


type Explanations = Written | Stored
