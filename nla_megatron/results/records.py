"""What `explain` and `score` write: JSON Lines, one record a row, and how they came about."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import torch
from torch import Tensor

from nla_megatron.console import is_first_rank
from nla_megatron.data.atomic import atomic_file, check_writable, writing
from nla_megatron.data.paths import split_slice
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.results.vectors import Vectors
from nla_megatron.roles.metrics import Scores, Tally

FORMAT_VERSION = 1
JSON_LINES = (".jsonl", ".ndjson")

type Record = Mapping[str, Any]


def check_output(path: Path | None, *, suffixes: tuple[str, ...], data: str | None = None) -> None:
    """Refuse now a file that could not be written later, or that would replace the input `data`."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: end this file's name in {suffixes[0]}.")
    if data and path.resolve() == split_slice(data)[0].resolve():
        raise InputError(f"{path} is the input, which would be lost. Write to another file.")
    if is_first_rank():
        check_writable(path)


def counts_of(statuses: Iterable[str]) -> dict[str, int]:
    counts = Counter(statuses)
    return {"rows": counts.total(), "cut_off": counts["cut_off"], "empty": counts["empty"]}


def with_samples_folded(records: Iterable[Record]) -> list[dict[str, Any]]:
    """Return one record for each vector: its first sample's, with the others as `samples`."""
    folded: list[dict[str, Any]] = []
    for record in records:
        if record.get("sample"):
            folded[-1].setdefault("samples", []).append(record)
        else:
            folded.append(dict(record))
    return folded


def figures_of(scores: Scores) -> dict[str, float | None]:
    """A figure is None where there are too few vectors, or too alike, to give it."""
    figures = {
        "cosine": scores.cosine.double().mean().item(),
        "shuffled_cosine": scores.shuffled_cosine,
        "mse": scores.mse.double().mean().item(),
        "fve": scores.fve,
        "shuffled_fve": scores.shuffled_fve,
    }
    return {name: None if math.isnan(x) else x for name, x in figures.items()}


class Scoreboard:
    """Each row gets its scores, but outliers stay out of the summary."""

    def __init__(self, norm: float | None) -> None:
        self._all, self._usual, self._outliers = Tally(norm), Tally(norm), 0

    def add(self, predictions: Tensor, targets: Tensor, outliers: np.ndarray) -> None:
        self._all.add(predictions, targets)
        self._outliers += int(outliers.sum())
        if not outliers.all():
            self._usual.add(predictions[~outliers], targets[~outliers])

    def summary(self) -> dict[str, float | None]:
        left_out = {"outliers": self._outliers} if self._outliers else {}
        return figures_of(self._usual.scores()) | left_out

    def rows(self, batches: Iterable[Tensor]) -> Iterator[dict[str, float]]:
        """Yield each row's scores. `batches` are the targets that were added, in their order."""
        scores, start = self._all.scores(), 0
        for targets in batches:
            cosine, mse = (x[start : start + len(targets)] for x in (scores.cosine, scores.mse))
            shuffled = self._all.shuffled_cosines(targets, cosine).float()
            for row in torch.stack([cosine, shuffled, mse], 1).tolist():
                yield dict(zip(("cosine", "shuffled_cosine", "mse"), row, strict=True))
            start += len(targets)


def in_words(summary: Record) -> str:
    """Return a summary's counts and figures, each beside what chance would give."""
    words = [
        f"{summary['rows']:,} rows, {summary['cut_off']:,} cut off, {summary['empty']:,} empty"
    ]
    for name in ("cosine", "mse", "fve"):
        if (value := summary.get(name)) is not None:
            chance = summary.get(f"shuffled_{name}")
            beside = "" if chance is None else f" (shuffled: {chance:.3f})"
            words.append(f"{name} {value:.3f}{beside}")
    if outliers := summary.get("outliers"):
        words.append(f"leaving out {outliers:,.0f} outlier(s): first tokens, or of unusual norm")
    return ", ".join(words)


def print_records(records: Iterable[Record]) -> None:
    with writing("the standard output", lambda: ""):
        sys.stdout.buffer.writelines(map(json_line, records))
        sys.stdout.flush()


def write_records(records: Iterable[Record], path: Path, vectors: Vectors, summary: Record) -> None:
    """Write the file whole or not at all. Its sidecar gets the summary, settings and all."""
    with atomic_file(path) as scratch:
        with scratch.open("wb") as file:
            file.writelines(map(json_line, records))
        sidecar = Sidecar(
            d_model=vectors.width,
            extract_layer=vectors.layer,
            base_model=vectors.base_model,
            row_count=len(vectors),
            provenance={"summary": dict(summary)},
        )
        save_sidecar(sidecar, path)


def json_line(record: Record) -> bytes:
    # orjson prints float32 in its shortest exact form, and never makes Python floats of it.
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    return orjson.dumps({"format_version": FORMAT_VERSION, **record}, option=options)
