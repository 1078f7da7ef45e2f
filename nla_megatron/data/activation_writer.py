"""Writing an activation file and its sidecar."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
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
    rows, width = 0, sidecar.d_model
    with atomic_file(path) as scratch:
        with ExitStack() as stack:
            writer = None
            pending: list[pa.Table] = []
            pending_bytes = 0
            for batch in batches:
                vectors = _float32(batch[VECTOR])
                if not len(vectors):
                    continue
                width = width or vectors.shape[-1]
                if vectors.ndim not in (2, 3) or vectors.shape[-1] != width:
                    raise InputError(
                        f"{path}: vectors are {list(vectors.shape)}, not [n, {width}]."
                    )
                table = pa.table({**batch, VECTOR: _fixed_size_lists(vectors)})
                writer = writer or stack.enter_context(_open(scratch, table.schema))
                if set(batch) != set(writer.schema.names):
                    raise InputError(f"{path}: each batch needs the columns {writer.schema.names}.")
                pending.append(table.select(writer.schema.names).cast(writer.schema))
                rows += len(table)
                if (pending_bytes := pending_bytes + table.nbytes) >= ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(pending))
                    pending, pending_bytes = [], 0
            if writer is None:
                raise InputError(f"{path} was not written: there are no rows.")
            if pending:
                writer.write_table(pa.concat_tables(pending))
        # The sidecar goes first, so that data never appears without it.
        save_sidecar(replace(sidecar, kind="dataset", d_model=width, row_count=rows), path)
    return rows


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
