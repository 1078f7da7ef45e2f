"""Activation files: one reader for every form, and a writer of the canonical one."""

import json
from bisect import bisect_right
from pathlib import Path
from typing import Any

import numpy as np

from nla_megatron.data.paths import list_shards, split_slice
from nla_megatron.data.row_readers import READERS, VECTOR
from nla_megatron.data.row_store import NOT_FINITE, NOT_VECTORS, SOUND, Store
from nla_megatron.errors import InputError


class RowError(InputError):
    """One row is bad. The others may be fine."""


class Activations:
    """Rows of vectors and text, in any order. Safe to fork and to pickle.

    A `row` argument counts from the start of the slice. Messages count from the start of the file.
    """

    def __init__(self, path: str | Path) -> None:
        self.path, rows = split_slice(path)
        self._shards = list_shards(self.path, READERS)
        self._store = Store(self.path, self._shards)
        self._absolute = self.path.absolute()
        total = len(self._store.shapes)
        self.rows = range(total)[rows]
        if not self.rows:
            raise InputError(f"{path} has no rows" + (f": the file has {total}." if total else "."))
        self.columns = self._store.columns
        self.cache = self._store.cache

        shapes = self._store.shapes[rows]
        self.counts, self._widths, self._faults = shapes.T
        widths, rows_of_width = np.unique(self._widths[self.counts > 0], return_counts=True)
        self.width = int(widths[rows_of_width.argmax()]) if len(widths) else None

    def __len__(self) -> int:
        return len(self.rows)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (f"{self._absolute}@[{self.rows.start}:{self.rows.stop}]",)

    def vectors(self, row: int, *, width: int | None = None) -> np.ndarray:
        """Return the row's raw vectors, float32 `[k, d]`, which must be finite and `width` wide.

        `width` defaults to that of most rows.
        """
        width = width or self.width or 0
        values = np.frombuffer(self._store.vectors[self.rows[row]], np.float32)
        count, found, fault = self._store.shapes[self.rows[row]].tolist()
        if fault == NOT_VECTORS:
            cause = f"{VECTOR} must be a list of numbers, or a list of such lists of one length."
        elif count and found != width:
            cause = (
                f"its vector has {found} values, but the width (d_model) is {width}. "
                "Use vectors and a sidecar from the same model."
            )
        elif fault == NOT_FINITE:
            index = int(np.isfinite(values).argmin())
            cause = (
                f"its vector is not finite: value {index % found} is {values[index]} as float32. "
                "Drop the row, or extract it again in bf16 or fp32."
            )
        else:
            return values.reshape(count, width)
        raise self.error(row, cause)

    def has_bad_vectors(self, *, width: int | None = None) -> np.ndarray:
        """Return a mask of the rows for which `vectors` raises, without reading them."""
        wrong_width = (self.counts > 0) & (self._widths != (width or self.width))
        return wrong_width | (self._faults != SOUND)

    def fields(self, row: int) -> dict[str, Any]:
        """Return every column of the row but its vectors."""
        return json.loads(self._store.fields[self.rows[row]].decode())

    def value(self, column: str, row: int) -> Any:
        """Return one cell. It is None when the row or the file lacks the column."""
        return self.vectors(row) if column == VECTOR else self.fields(row).get(column)

    def prompt(self, row: int) -> str | list[dict[str, str]] | None:
        """Return a string or a list of messages, still holding `<INJECT>`."""
        return self.value("prompt", row)

    def response(self, row: int) -> str | None:
        return self.value("response", row)

    def error(self, row: int, cause: str) -> RowError:
        """Return the error to raise for a bad row, naming its file and its number there."""
        index = self.rows[row]
        shard = bisect_right(self._store.shard_starts, index) - 1
        return RowError(
            f"{self._shards[shard]}, row {index - self._store.shard_starts[shard]}: {cause}"
        )


def open_activations(path: str | Path) -> Activations:
    """Open a data file or a folder of shards. `X@[a:b]` takes a slice of the rows."""
    return Activations(path)
