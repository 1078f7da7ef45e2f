"""Each form of data file, as one stream of rows."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from nla_megatron.data.paths import JSON_SUFFIXES, PARQUET_SUFFIXES, suffix_of
from nla_megatron.data.textfiles import read_json_rows
from nla_megatron.errors import InputError

VECTOR = "activation_vector"
LAYER = "activation_layer"
TEXT, IDS = "detokenized_text_truncated", "token_ids"
"""What the subject had read, up to and including the vector's token: as text, and as token ids."""

Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[Row]:
    """Yield each row of one file as a dict by column."""
    if (reader := READERS.get(suffix_of(path))) is None:
        raise InputError(f"{path}: unknown format. The name must end in {', '.join(READERS)}.")
    return reader(path)


def parquet_rows(path: Path, columns: Sequence[str] | None = None) -> Iterator[Row]:
    """Yield the rows of a Parquet file, holding a few pages at a time, never a row group."""
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if repeated := [name for name in names if names.count(name) > 1]:
                raise InputError(f"{path} has two columns named {repeated[0]!r}. Keep one.")
            for batch in file.iter_batches(256, columns=columns, use_threads=False):
                values = [_values(name, batch[name]) for name in batch.schema.names]
                for row in zip(*values, strict=True):
                    yield dict(zip(batch.schema.names, row, strict=True))
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"cannot read {path} as Parquet: {str(error).strip()} If it was cut short, or is a "
            "Git LFS pointer, download it again."
        ) from None


def _values(name: str, column: pa.Array) -> Any:
    if name != VECTOR:
        return column.to_pylist()
    # One NumPy view a row, and no Python floats.
    return getattr(column, "storage", column).to_numpy(zero_copy_only=False)


def _json_rows(path: Path) -> Iterator[Row]:
    for index, row in enumerate(read_json_rows(path)):
        if not isinstance(row, dict | list):
            raise InputError(f"{path}, row {index}: {row!r:.40} is neither an object nor a vector.")
        yield row if isinstance(row, dict) else {VECTOR: row}


def _npy_rows(path: Path) -> Iterator[Row]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, OSError, EOFError):
        raise InputError(
            f"{path} is not a whole NumPy array of numbers. Pickled objects are never loaded: "
            "save one float array [rows, d] with numpy.save."
        ) from None
    return _array_rows(path, array)


def load_torch(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"  # the older format cannot be mapped
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError, ValueError):
        raise InputError(
            f"{path} is damaged or holds more than tensors. Pickled objects are never loaded: "
            "save one tensor [rows, d] with torch.save."
        ) from None


def load_safetensors(path: Path) -> Any:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from None


def _array_rows(path: Path, saved: Any) -> Iterator[Row]:
    if isinstance(saved, Mapping):
        if VECTOR not in saved and len(saved) != 1:
            raise InputError(
                f"{path} holds {len(saved)} entries ({', '.join(map(str, list(saved)[:5]))}). "
                f"Save the vectors alone, or under the key {VECTOR!r}."
            )
        saved = saved[VECTOR] if VECTOR in saved else next(iter(saved.values()))
    if isinstance(saved, list | tuple) and all(isinstance(row, torch.Tensor) for row in saved):
        rows: Any = saved
    elif isinstance(saved, np.ndarray | torch.Tensor) and 1 <= saved.ndim <= 3:
        rows = saved[None] if saved.ndim == 1 else saved
    else:
        found = list(saved.shape) if hasattr(saved, "shape") else type(saved).__name__
        raise InputError(f"{path} must hold an array [d], [rows, d] or [rows, k, d], not {found}.")
    for index in range(len(rows)):
        row = rows[index]
        if isinstance(row, torch.Tensor):  # NumPy has no bfloat16
            row = (row.float() if row.is_floating_point() else row).numpy(force=True)
        yield {VECTOR: row}


TENSOR_LOADERS = {".pt": load_torch, ".pth": load_torch, ".safetensors": load_safetensors}


def _tensor_rows(path: Path) -> Iterator[Row]:
    return _array_rows(path, TENSOR_LOADERS[suffix_of(path)](path))


READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    **dict.fromkeys(PARQUET_SUFFIXES, parquet_rows),
    **dict.fromkeys(JSON_SUFFIXES, _json_rows),
    ".npy": _npy_rows,
    **dict.fromkeys(TENSOR_LOADERS, _tensor_rows),
}
