"""Scoring explanations by the vectors that a reconstructor makes of them."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from nla_megatron.console import say
from nla_megatron.data.activations import Activations
from nla_megatron.data.atomic import writing
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.templates import INJECT, unwrap_explanation
from nla_megatron.results.parts import Parts, in_parts
from nla_megatron.results.records import (
    JSON_LINES,
    Record,
    Scoreboard,
    check_output,
    counts_of,
    in_words,
    print_records,
    write_records,
)
from nla_megatron.results.vectors import FileVectors, Vectors, check_fit
from nla_megatron.roles.reconstructor import Reader, Reconstructor
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank, use_layout
from nla_megatron.weights.model_source import ModelSource


class Scoring:
    """A reconstructor that is checked against `vectors` now, and in memory only while it runs."""

    def __init__(self, source: ModelSource, vectors: Vectors, sidecar: str | None = None) -> None:
        source = source.at_layer(vectors.layer if source.layer is None else None)
        self._source, self._vectors, self._sidecar = source, vectors, sidecar
        self.reader = Reader(source, sidecar)
        check_fit(vectors, source, source.layer)

    def run(
        self,
        texts_of: Callable[[range], list[str]],
        checksum: str,
        output: Path | None,
        layout: Layout,
        *,
        as_prompts: bool = False,
    ) -> None:
        """Reconstruct every row from the texts with this `checksum`. All ranks call this."""
        model = (self._source.checksum, self.reader.template, layout.params_dtype)
        self.parts = Parts[Tensor](
            in_parts(len(self._vectors)), output, (model, checksum, as_prompts)
        )
        self.parts.make(
            "Scoring",
            lambda: Reconstructor(self._source, sidecar=self._sidecar, **vars(layout)),
            lambda role, rows: role.reconstruct(texts_of(rows), as_prompts=as_prompts),
        )

    def summary(self) -> dict[str, Any]:
        """On rank 0, after the run, as is `rows`."""
        return self._scores.summary() | {
            "reconstructor": {
                "model": self._source.lasting_name,
                "layer": self._source.layer,
                "mse_scale": self.reader.norm or "raw",
            }
        }

    def rows(self) -> Iterator[Record]:
        return self._scores.rows(map(self._vectors.take, self.parts.slices))

    @functools.cached_property
    def _scores(self) -> Scoreboard:
        scores, vectors = Scoreboard(self.reader.norm), self._vectors
        for rows in self.parts.slices:
            scores.add(self.parts[rows], vectors.take(rows), vectors.outliers[rows])
        return scores


def score(
    source: ModelSource, path: str, sidecar: str | None, output: Path | None, layout: Layout
) -> None:
    """Print the summary of a file's scores, and write each row's to `output`."""
    check_output(output, suffixes=JSON_LINES, data=path)
    vectors = FileVectors(path)
    scoring, data = Scoring(source, vectors, sidecar), vectors.data
    column = column_of_explanations(data)
    checksum = check_explanations(data, column, scoring.reader)

    def status(row: int) -> str:
        return status_of(data, row, unwrap_explanation(data.value(column, row)))

    def report() -> None:
        summary = counts_of(map(status, range(len(data)))) | scoring.summary() | vectors.history
        say(in_words(summary))
        with writing(output or "", scoring.parts.store.kept):
            print_records([summary])
            if output:
                records = (
                    {**vectors.origin(row), "status": status(row), **figures}
                    for row, figures in enumerate(scoring.rows())
                )
                write_records(records, output, vectors, summary)
        scoring.parts.store.delete()

    def texts_of(rows: range) -> list[str]:
        return [data.value(column, row) for row in rows]

    use_layout(layout)
    scoring.run(texts_of, checksum, output, layout, as_prompts=column == "prompt")
    by_first_rank(report)


def status_of(data: Activations, row: int, explanation: str) -> str:
    if data.value("status", row) == "cut_off":
        return "cut_off"
    return "complete" if explanation else "empty"


def check_explanations(data: Activations, column: str, reader: Reader) -> str:
    """Read them all, so that a bad row is met now. Return their checksum."""
    checksum = hashlib.sha256()
    for row in range(len(data)):
        text = data.value(column, row)
        try:
            reader.encode(text, is_prompt=column == "prompt", name=f"its {column}")
        except InputError as error:
            raise data.error(row, str(error)) from None
        checksum.update(ascii(text).encode())
    return checksum.hexdigest()


def column_of_explanations(data: Activations) -> str:
    column = next((c for c in ("explanation", "response", "prompt") if c in data.columns), None)
    first = data.prompt(0)
    # A reconstructor's prompt may quote <INJECT> too, but then its sidecar says whose it is.
    has_site = INJECT in str(first) and (find_sidecar(data.path) or Sidecar()).role != "ar"
    if column is None or (column == "prompt" and (isinstance(first, list) or has_site)):
        raise InputError(
            f"{data.path} has no explanations: its columns are {', '.join(data.columns)}. Add a "
            "column `explanation`, or have `nla-megatron explain` write them."
        )
    return column
