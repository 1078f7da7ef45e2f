"""Finding every bad row before the first step."""

from collections.abc import Callable

import numpy as np

from nla_megatron.data.activations import Activations, RowError
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.errors import InputError

ROWS_SHOWN = 5


def check_vectors(data: Activations, *, d_model: int | None = None) -> None:
    """Raise an `InputError` unless each row has vectors, finite and `d_model` wide."""
    if VECTOR not in data.columns:
        raise InputError(f"{data.path} has no column {VECTOR}. It has {', '.join(data.columns)}.")

    def fail(row: int) -> None:
        data.vectors(row, width=d_model)
        raise data.error(row, "it has no vector. Drop the row.")

    report_bad_rows(data, data.has_bad_vectors(width=d_model) | (data.counts == 0), fail)


def report_bad_rows(data: Activations, bad: np.ndarray, fail: Callable[[int], None]) -> None:
    """If the mask `bad` has any row, raise one error with what `fail` says of the first few."""
    rows = np.flatnonzero(bad).tolist()
    if not rows:
        return
    lines = [f"{len(rows):,} of the {len(data):,} rows of {data.path} are bad (rows count from 0):"]
    for row in rows[:ROWS_SHOWN]:
        try:
            fail(row)
        except RowError as error:
            lines.append(str(error))
    if len(rows) > ROWS_SHOWN:
        lines.append(f"... and {len(rows) - ROWS_SHOWN:,} more.")
    raise InputError("\n  ".join(lines))
