"""Outputs that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nla_megatron.errors import InputError


@contextmanager
def atomic_file(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path to write. If the block succeeds, it replaces `path`."""
    target = Path(path).resolve()
    if target.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    with _scratch_beside(target) as scratch:
        yield scratch / target.name
        _flush(scratch / target.name)
        (scratch / target.name).replace(target)


@contextmanager
def atomic_folder(path: str | Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder to fill. If the block succeeds, it becomes `path`.

    A `path` that already holds something is refused before the block runs, unless `overwrite`.
    """
    target = Path(path).resolve()
    if target.is_file() or (target.is_dir() and not overwrite and any(target.iterdir())):
        raise InputError(f"{path} already exists. Remove it, or choose another output folder.")
    with _scratch_beside(target) as scratch:
        new = scratch / "new"
        new.mkdir()
        yield new
        for file in new.rglob("*"):
            _flush(file)
        if overwrite and target.exists():
            target.rename(scratch / "old")
        new.rename(target)


@contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    # A rename is atomic only within one file system.
    scratch = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}. Choose another.") from None
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
