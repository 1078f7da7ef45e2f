"""Derived files that are built once, by one of however many processes, and read at random."""

import hashlib
import os
import shutil
import socket
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from nla_megatron.data.atomic import atomic_folder, remove_abandoned, writing
from nla_megatron.errors import InputError


def cache_root() -> Path:
    """Return `$NLA_CACHE_DIR`, or else `nla-megatron` in the user's cache folder."""
    if chosen := os.environ.get("NLA_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nla-megatron"


def digest(*parts: object) -> str:
    """Return a short name for `parts`."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]


@contextmanager
def built(folder: Path | None, build: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a folder that `build` has filled, now or earlier. Open its files within the block.

    With no `folder`, it is a temporary one: open files outlive their names.
    """
    if folder is None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            with writing(scratch, lambda: "Set TMPDIR to a folder with room."):
                build(Path(scratch))
            yield Path(scratch)
        return
    if not _is_whole(folder):
        try:
            _build_once(folder, build)
        except OSError as error:
            raise InputError(
                f"the cache failed: {error} Set NLA_CACHE_DIR to a writable folder with room "
                "for an uncompressed copy of the data."
            ) from None
    yield folder


def remove_predecessors(folder: Path) -> None:
    """Delete the folders beside `folder` that this host built.

    Another host's may be in use: it can have its own copy of the data under the same path.
    """
    for host in folder.parent.glob("[!.]*/host"):
        with suppress(OSError):
            if host.parent != folder and host.read_text() == socket.gethostname():
                shutil.rmtree(host.parent)


def _is_whole(folder: Path) -> bool:
    # Scratch disks are purged a file at a time.
    try:
        return all((folder / name).exists() for name in (folder / "files").read_text().split())
    except OSError:
        return False


def _build_once(folder: Path, build: Callable[[Path], None]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Not a soft lock, which a killed process would leave held.
    lock = FileLock(folder.with_name(f".{folder.name}.lock"), fallback_to_soft=False)
    with ExitStack() as held:
        # Where locks are missing, or local to a node, several build and the first rename wins.
        with suppress(OSError):
            held.enter_context(lock)
            remove_abandoned(folder)
        was_there = folder.exists()  # asked first: another node's build may land at any moment
        if _is_whole(folder):
            return
        if was_there:
            shutil.rmtree(folder, ignore_errors=True)
        try:
            with atomic_folder(folder) as scratch:
                build(scratch)
                (scratch / "host").write_text(socket.gethostname())
                (scratch / "files").write_text("\n".join(f.name for f in scratch.iterdir()))
        except (OSError, InputError):
            if not _is_whole(folder):
                raise


@contextmanager
def write_records(path: Path) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that appends one record to the file that `Records` reads."""
    offsets = array("q", [0])
    with path.open("wb", buffering=1 << 20) as file:
        yield lambda record: offsets.append(offsets[-1] + file.write(record))
    np.save(path.with_suffix(".offsets.npy"), np.asarray(offsets))


class Records:
    """Byte strings by number. Each costs one `pread`, which has no file position to share."""

    def __init__(self, path: Path) -> None:
        self._offsets = np.load(path.with_suffix(".offsets.npy"))
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __getitem__(self, index: int) -> bytearray:
        start, stop = self._offsets[index : index + 2].tolist()
        record = bytearray(stop - start)
        if os.preadv(self._descriptor, [record], start) != len(record):
            raise InputError(f"a file in the cache {cache_root()} is cut short. Delete the cache.")
        return record
