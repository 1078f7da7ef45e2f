"""What `explain` and `score` write: JSON Lines, one record a row."""

import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from nla_megatron.console import is_first_rank
from nla_megatron.data.atomic import atomic_file
from nla_megatron.data.paths import split_slice
from nla_megatron.errors import InputError
from nla_megatron.roles.metrics import Scores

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
        with suppress(_Rehearsed), atomic_file(path):
            raise _Rehearsed


def row_scores(scores: Scores, row: int) -> dict[str, Any]:
    return {"cosine": scores.cosine[row].item(), "mse": scores.mse[row].item()}


def summary_of(scores: Scores) -> dict[str, Any]:
    """The FVEs are None when the vectors have no variance to explain."""
    means = {
        "cosine": scores.cosine.double().mean().item(),
        "mse": scores.mse.double().mean().item(),
    }
    fves = {"fve": scores.fve, "shuffled_fve": scores.shuffled_fve}
    return (
        {"rows": len(scores.mse)}
        | means
        | {k: None if math.isnan(x) else x for k, x in fves.items()}
    )


def write_records(records: Iterable[Record], path: Path | None) -> None:
    """Write a file whole or not at all, or else to stdout, on the first rank."""
    if not is_first_rank():
        return
    # orjson prints float32 in its shortest exact form, and never makes Python floats of it.
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    lines = (orjson.dumps({"format_version": FORMAT_VERSION, **r}, option=options) for r in records)
    if path is None:
        sys.stdout.buffer.writelines(lines)
        sys.stdout.flush()
        return
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        file.writelines(lines)


class _Rehearsed(Exception):
    """Leaves `atomic_file` without replacing anything."""
