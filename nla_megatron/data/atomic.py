"""Outputs that one job writes at a time, and that appear whole or not at all."""

import errno
import os
import shutil
import socket
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from nla_megatron.console import is_first_rank, say
from nla_megatron.errors import InputError, WriteError

_REFUSALS = "ENOSPC EDQUOT EFBIG EROFS EACCES EIO EPIPE".split()


@contextmanager
def writing(path: str | Path, kept: Callable[[], str]) -> Iterator[None]:
    """Report a disk's refusal as a `WriteError`, which ends with what `kept()` then says."""
    try:
        yield
    except WriteError as error:
        raise WriteError(f"{error} {kept()}".rstrip()) from None
    except InputError:
        raise
    except BaseException as error:  # Arrow, safetensors and torch each wrap it in their own type
        for cause in (os.strerror(getattr(errno, name)) for name in _REFUSALS):
            if cause in str(error):
                raise WriteError(f"cannot write {path}: {cause}. {kept()}".rstrip()) from None
        raise


@contextmanager
def holding(path: str | Path, name: str | Path | None = None) -> Iterator[None]:
    """Keep other jobs from the file or folder `path`, which need not exist yet.

    The first rank locks a file beside it. The system frees that lock if the job dies.
    """
    target = Path(path).resolve()
    file = target.with_name(f".{target.name[:100]}.lock")
    with ExitStack() as held:
        if is_first_rank():
            check_writable_beside(target)
            try:
                held.enter_context(FileLock(file, blocking=False, fallback_to_soft=False))
                held.callback(file.unlink, missing_ok=True)
            except Timeout:
                raise InputError(
                    f"another job is writing {name or path}. Wait for it, or choose another output."
                ) from None
            except OSError as error:
                say(f"warning: cannot lock {file}: {error.strerror}. Start no second job on it.")
        yield


def check_writable(path: str | Path) -> None:
    """Refuse now a file that could not be written later."""
    check_writable_beside(_as_file(path))


def check_writable_beside(target: Path) -> None:
    with _scratch_beside(target) as scratch:
        (scratch / "trial").write_bytes(b"?")


@contextmanager
def atomic_file(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path to write. If the block succeeds, it replaces `path`."""
    target = _as_file(path)
    with _scratch_beside(target) as scratch:
        yield scratch / target.name
        flush_to_disk(scratch / target.name)
        (scratch / target.name).replace(target)


@contextmanager
def atomic_folder(path: str | Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder to fill. If the block succeeds, it becomes `path`.

    A `path` that already holds something is refused before the block runs, unless `overwrite`.
    """
    target = Path(path).resolve()
    if target.is_file() or (target.is_dir() and not overwrite and any(target.iterdir())):
        raise InputError(f"{path} already exists. Remove it, or choose another output folder.")
    if target.is_mount():
        raise InputError(f"{path} is a mount point. Name a new folder inside it.")
    with _scratch_beside(target) as scratch:
        new = scratch / "new"
        new.mkdir()
        yield new
        for file in new.rglob("*"):
            flush_to_disk(file)
        if overwrite and target.exists():
            target.rename(scratch / "old")
        new.rename(target)


def remove_abandoned(target: Path) -> None:
    """Delete what killed writers of `target` left on this host. Another host's may be alive."""
    for scratch in target.parent.iterdir():
        if scratch.name.startswith(_scratch_prefix(target)):
            shutil.rmtree(scratch, ignore_errors=True)


def _as_file(path: str | Path) -> Path:
    if (target := Path(path).resolve()).is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    return target


def _scratch_prefix(target: Path) -> str:
    return f".{target.name[:100]}.{zlib.crc32(socket.gethostname().encode()):08x}-"


@contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    # A rename is atomic only within one file system.
    scratch = target.with_name(f"{_scratch_prefix(target)}{uuid.uuid4().hex[:8]}.partial")
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise WriteError(f"cannot write {target}: {error.strerror}. Choose another.") from None
    try:
        with writing(target, lambda: "It is as it was before." if target.is_file() else ""):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
