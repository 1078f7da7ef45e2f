"""What a data path means: a file or a folder of shards, with an optional row slice."""

import re
from collections.abc import Collection
from pathlib import Path

from nla_megatron.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}


def split_slice(path: str | Path) -> tuple[Path, slice]:
    """Split `X@[a:b]` into the path and a slice, which counts as Python's do."""
    name, at, rest = str(path).rpartition("@[")
    if not at or "/" in rest:
        return Path(path).expanduser(), slice(None)
    bounds = re.fullmatch(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\]", rest)
    if bounds is None:
        raise InputError(f"{path}: write a row slice as @[start:stop], such as @[0:1000].")
    start, stop = (None if bound is None else int(bound) for bound in bounds.groups())
    return Path(name).expanduser(), slice(start, stop)


def held_out_file(data: str | Path) -> str | None:
    """Return the file of held-out rows that `extract` or `label` wrote beside `data`, if any."""
    path, _ = split_slice(data)
    twin = path.parent / f"{path.stem}_held_out{path.suffix}"
    return str(twin) if path.is_file() and twin.is_file() else None


def suffix_of(path: Path) -> str:
    """Return the suffix that names the format, looking past `.gz` and its like."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def list_shards(path: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the file `path`, or the data files in that folder with shard 2 before shard 10."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path}: no such file or folder.")
    shards = [
        file
        for file in path.iterdir()
        if suffix_of(file) in suffixes
        and suffix_of(file) != ".json"  # beside shards, that is metadata
        and not file.name.startswith((".", "_"))
    ]
    if not shards:
        raise InputError(f"{path} holds no data file ({', '.join(suffixes)}). Name the file.")
    return in_order(path, shards)


def in_order(path: Path, shards: list[Path]) -> list[Path]:
    """Sort the shards of the folder `path`, which must be of one format."""
    kinds = sorted({suffix_of(shard) for shard in shards})
    if len(kinds) > 1:
        raise InputError(
            f"{path} mixes {' and '.join(kinds)} files, so it is unclear which are the shards. "
            "Name one file, or give the shards a folder of their own."
        )
    return sorted(shards, key=natural_order)


def natural_order(path: Path) -> tuple[list[str], str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", path.name)], path.name
