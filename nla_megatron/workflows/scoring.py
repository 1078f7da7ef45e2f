"""Scoring explanations by the vectors that a reconstructor makes of them."""

from collections.abc import Callable
from itertools import batched
from pathlib import Path

from nla_megatron.console import progress
from nla_megatron.data.activations import Activations
from nla_megatron.errors import InputError
from nla_megatron.prompts.templates import INJECT
from nla_megatron.roles.metrics import Scores, Tally
from nla_megatron.roles.reconstructor import JOB_ROWS, Reader, Reconstructor
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.replicas import copies
from nla_megatron.weights.model_source import ModelSource
from nla_megatron.workflows.results import (
    JSON_LINES,
    check_output,
    row_scores,
    summary_of,
    write_records,
)
from nla_megatron.workflows.vector_sources import FileVectors, Vectors, check_fit


class Scoring:
    """A reconstructor that is checked against `vectors` now, and in memory only while it scores."""

    def __init__(self, source: ModelSource, vectors: Vectors, sidecar: str | None = None) -> None:
        self._source, self._vectors, self._sidecar = source, vectors, sidecar
        self.reader = Reader(source, sidecar)
        check_fit(vectors, source, source.architecture.blocks - 1)

    def run(
        self, text_of: Callable[[int], str], layout: Layout, *, as_prompts: bool = False
    ) -> Scores:
        """Score each vector against the text of its row, with a few rows in memory at a time."""
        tally, count = Tally(self.reader.norm), len(self._vectors)
        with (
            Reconstructor(self._source, sidecar=self._sidecar, **vars(layout)) as reconstructor,
            progress("Scoring", count, "rows") as bar,
        ):
            for rows in batched(range(count), JOB_ROWS * copies().size()):
                made = reconstructor.reconstruct(list(map(text_of, rows)), as_prompts=as_prompts)
                tally.add(made, self._vectors.take(rows))
                bar.update(len(rows))
        return tally.scores()


def score(
    source: ModelSource, path: str, sidecar: str | None, output: Path | None, layout: Layout
) -> None:
    """Print the summary of a file's scores, and write each row's to `output`."""
    check_output(output, suffixes=JSON_LINES, data=path)
    vectors = FileVectors(path)
    scoring, data = Scoring(source, vectors, sidecar), vectors.data
    column = _column_of_explanations(data)
    as_prompts = column == "prompt"
    for row in range(len(data)):
        try:
            scoring.reader.encode(
                data.value(column, row), is_prompt=as_prompts, name=f"its {column}"
            )
        except InputError as error:
            raise data.error(row, str(error)) from None

    scores = scoring.run(lambda row: data.value(column, row), layout, as_prompts=as_prompts)
    if output:
        write_records((vectors.origin(i) | row_scores(scores, i) for i in range(len(data))), output)
    write_records([summary_of(scores)], None)


def _column_of_explanations(data: Activations) -> str:
    column = next((c for c in ("explanation", "response", "prompt") if c in data.columns), None)
    first = data.prompt(0)
    if column is None or (column == "prompt" and (isinstance(first, list) or INJECT in str(first))):
        raise InputError(
            f"{data.path} has no explanations: its columns are {', '.join(data.columns)}. Add a "
            "column `explanation`, or have `nla-megatron explain` write them."
        )
    return column
