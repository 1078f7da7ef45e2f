"""Writing an activation file and its sidecar."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from nla_megatron.data.atomic import atomic_file
from nla_megatron.data.paths import PARQUET_SUFFIXES
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError

ROW_GROUP_BYTES = 64 << 20


def write_activations(
    path: str | Path, batches: Iterable[Mapping[str, Any]], sidecar: Sidecar
) -> int:
    """Stream `batches` to a Parquet file that appears whole or not at all. Return its row count.

    A batch maps each column to its values. `activation_vector` is an array or a tensor, `[n, d]`
    or `[n, k, d]`. The sidecar is saved with the width and the row count filled in.
    """
    if Path(path).suffix.lower() not in PARQUET_SUFFIXES:
        raise InputError(f"{path}: activations are written as Parquet. End the name in .parquet.")
    with atomic_file(path) as scratch:
        with closing(ActivationWriter(scratch, sidecar.d_model, name=path)) as writer:
            for batch in batches:
                writer.add(batch)
            writer.finish()
        if not writer.rows:
            raise InputError(f"{path} was not written: there are no rows.")
        # The sidecar goes first, so that data never appears without it.
        save_sidecar(writer.described(sidecar), path)
    return writer.rows


class ActivationWriter:
    """The Parquet file of `write_activations`, for a caller that fills several at once."""

    def __init__(
        self, path: Path, width: int | None, *, name: str | Path | None = None, share: float = 1
    ) -> None:
        """Its row groups, which wait in memory, are this `share` of the usual size."""
        self.path, self.rows = path, 0
        self._width, self._name, self._limit = width, name or path, share * ROW_GROUP_BYTES
        self._file: pq.ParquetWriter | None = None
        self._pending: list[pa.Table] = []
        self._pending_bytes = 0

    def add(self, batch: Mapping[str, Any]) -> None:
        vectors = _float32(batch[VECTOR])
        if not len(vectors):
            return
        self._width = width = self._width or vectors.shape[-1]
        if vectors.ndim not in (2, 3) or vectors.shape[-1] != width:
            raise InputError(f"{self._name}: vectors are {list(vectors.shape)}, not [n, {width}].")
        table = pa.table({**batch, VECTOR: _fixed_size_lists(vectors)})
        self._file = self._file or _open(self.path, table.schema)
        schema = self._file.schema
        if set(batch) != set(schema.names):
            raise InputError(f"{self._name}: each batch needs the columns {schema.names}.")
        self._pending.append(table.select(schema.names).cast(schema))
        self.rows += len(table)
        self._pending_bytes += table.nbytes
        if self._pending_bytes >= self._limit:
            self._write_pending()

    def finish(self) -> None:
        """With no rows, there is no file."""
        self._write_pending()
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def described(self, sidecar: Sidecar) -> Sidecar:
        return replace(sidecar, kind="dataset", d_model=self._width, row_count=self.rows)

    def _write_pending(self) -> None:
        if self._file and self._pending:
            self._file.write_table(pa.concat_tables(self._pending))
            self._pending, self._pending_bytes = [], 0


def _open(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    # A column that starts with nulls has no type yet, and the optional columns are mostly text.
    schema = pa.schema(f.with_type(pa.string()) if f.type == pa.null() else f for f in schema)
    # Activations never repeat, so a dictionary of them only costs time.
    return pq.ParquetWriter(path, schema, use_dictionary=False)


def _float32(vectors: Any) -> np.ndarray:
    if isinstance(vectors, torch.Tensor):
        vectors = vectors.float().numpy(force=True)
    return np.array(vectors, np.float32)  # a copy: the caller may reuse its buffer


def _fixed_size_lists(vectors: np.ndarray) -> pa.Array:
    column = pa.array(vectors.reshape(-1))
    for size in reversed(vectors.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column
