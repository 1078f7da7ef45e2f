"""A data set laid out for random access, which compressed Parquet and JSON Lines are not."""

import json
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from nla_megatron.data.disk_cache import (
    Records,
    built,
    cache_root,
    digest,
    remove_predecessors,
    write_records,
)
from nla_megatron.data.row_readers import VECTOR, read_rows

LAYOUT_VERSION = 1
CACHE_ABOVE_BYTES = 32 << 20
"""Smaller data is converted afresh each time, and leaves nothing behind."""

SOUND, NOT_FINITE, NOT_VECTORS = range(3)


class Store:
    """Row `i` is `vectors[i]` (float32), `fields[i]` (its other columns, as JSON) and
    `shapes[i]`: the number of vectors, their width, and `SOUND` or a fault.
    """

    def __init__(self, source: Path, shards: list[Path]) -> None:
        stats = [shard.stat() for shard in shards]
        stamps = [
            (f.name, s.st_size, s.st_mtime_ns, s.st_ctime_ns)
            for f, s in zip(shards, stats, strict=True)
        ]
        self.cache: Path | None = None
        if sum(stat.st_size for stat in stats) > CACHE_ABOVE_BYTES:
            source = source.resolve()
            home = cache_root() / "data" / f"{source.name[:100]}-{digest(str(source))}"
            self.cache = home / digest(LAYOUT_VERSION, stamps)
            remove_predecessors(self.cache)

        with built(self.cache, lambda folder: _convert(shards, folder)) as folder:
            self.vectors = Records(folder / "vectors.bin")
            self.fields = Records(folder / "fields.bin")
            self.shapes: np.ndarray = np.load(folder / "shapes.npy")
            contents = json.loads((folder / "contents.json").read_text())
        self.columns: tuple[str, ...] = tuple(contents["columns"])
        self.shard_starts: list[int] = contents["shard_starts"]


def _convert(shards: list[Path], folder: Path) -> None:
    columns: dict[str, None] = {}
    shard_starts = []
    shapes = array("i")
    with (
        write_records(folder / "vectors.bin") as add_vectors,
        write_records(folder / "fields.bin") as add_fields,
        tqdm(desc=f"Indexing {shards[0].name}", unit=" rows", delay=3, mininterval=2) as progress,
        np.errstate(over="ignore"),  # too large for float32 is reported as not finite
    ):
        for shard in shards:
            shard_starts.append(len(shapes) // 3)
            for row in read_rows(shard):
                columns |= dict.fromkeys(row)
                vectors, fault = _as_vectors(row.pop(VECTOR, None))
                shapes.extend((*vectors.shape, fault))
                add_vectors(vectors.tobytes())
                add_fields(json.dumps(row, default=_as_text).encode())
                progress.update()
    np.save(folder / "shapes.npy", np.asarray(shapes).reshape(-1, 3))
    contents = {"columns": list(columns), "shard_starts": shard_starts}
    (folder / "contents.json").write_text(json.dumps(contents))


def _as_vectors(value: Any) -> tuple[np.ndarray, int]:
    nothing = np.empty((0, 0), np.float32)
    if value is None:
        return nothing, SOUND
    try:
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = list(value)
        vectors = np.asarray(value)
        if vectors.ndim not in (1, 2) or vectors.dtype.kind in "bc":
            return nothing, NOT_VECTORS
        vectors = np.atleast_2d(vectors.astype(np.float32, copy=False))
    except (ValueError, TypeError, OverflowError):
        return nothing, NOT_VECTORS
    if not vectors.size:
        return nothing, SOUND
    return vectors, SOUND if np.isfinite(vectors).all() else NOT_FINITE


def _as_text(value: object) -> str:
    # Some Parquet writers leave strings untagged, as bytes.
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
