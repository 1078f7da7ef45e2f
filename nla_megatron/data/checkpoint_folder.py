"""Where things lie in a Megatron checkpoint's folder, and which iterations may be deleted.

An iteration is temporary while a mark lies beside it. A reader holds a shared lock on that mark.
"""

import contextlib
import fcntl
import shutil
from pathlib import Path
from typing import BinaryIO

from nla_megatron.console import is_first_rank, say
from nla_megatron.data.atomic import atomic_file
from nla_megatron.data.hub import download, is_local, split_revision, split_subfolder
from nla_megatron.errors import InputError

TRACKER = "latest_checkpointed_iteration.txt"
HF_FILES = "huggingface"
"""The folder that keeps the base model's config and tokenizer."""

_marks_in_use: dict[Path, BinaryIO] = {}


def holds_checkpoint(folder: str | Path | None) -> bool:
    """Megatron writes the tracker last, so a first save that was killed does not count."""
    return folder is not None and Path(folder, TRACKER).is_file()


def latest(folder: Path) -> Path | None:
    """Return the newest finished iteration in a checkpoint folder, or `folder` if it is one.

    A run that is still saving there does not delete it while this process lives.
    """
    if not (holds_checkpoint(folder) or _is_iteration(folder)):
        return None
    iteration = folder if _is_iteration(folder) else tracked(folder)
    if is_first_rank() and (mark := _mark_of(iteration.resolve())) not in _marks_in_use:
        with contextlib.suppress(OSError):  # it has no mark, or the file system has no locks
            fcntl.lockf(_marks_in_use.setdefault(mark, mark.open("rb")), fcntl.LOCK_SH)
    if _is_iteration(iteration):
        return iteration
    if iteration == folder or iteration != tracked(folder):  # a save has just replaced it
        return latest(folder)
    raise InputError(
        f"{folder / TRACKER} names {iteration.name}, but {iteration} is not a finished torch_dist "
        "checkpoint. Name an iteration's folder, or convert it with --ckpt-convert-format."
    )


def iteration_in(root: Path, step: int) -> Path:
    return root / f"iter_{step:07d}"


def tracked(root: Path) -> Path:
    """Return the iteration that the tracker names, in whichever format it was saved."""
    if name := (root / TRACKER).read_text().strip():
        return iteration_in(root, int(name)) if name.isdigit() else root / name
    # Megatron empties the tracker before it writes the step that it has just saved.
    return max(filter(_is_iteration, root.glob("iter_*")), default=root / "no iteration")


def tracked_step(root: Path) -> int | None:
    """Return None if there is no checkpoint, or only Megatron's `release`."""
    number = tracked(root).name.removeprefix("iter_") if holds_checkpoint(root) else ""
    return int(number) if number.isdigit() else None


def track(root: Path, step: int) -> None:
    if not (holds_checkpoint(root) and (root / TRACKER).read_text().strip() == str(step)):
        with atomic_file(root / TRACKER) as scratch:
            scratch.write_text(str(step))


def drop_stale_train_state(root: Path) -> None:
    """Megatron believes this file before the tracker, and a kill may leave it torn or ahead."""
    copy, original = root / "latest_train_state.pt", Path()
    if holds_checkpoint(root):
        original = tracked(root) / "train_state.pt"
    if copy.is_file() and not (original.is_file() and original.read_bytes() == copy.read_bytes()):
        copy.unlink()


def mark_temporary(iteration: Path, *, keep: bool) -> None:
    """Call this before it is written. `keep` notes that it is to be kept once it is finished."""
    iteration.parent.mkdir(parents=True, exist_ok=True)
    _mark_of(iteration).write_text("keep" * keep)


def temporary_in(root: Path) -> list[tuple[int, bool]]:
    """Return the step of each marked iteration, and whether it is to be kept."""
    found = []
    for mark in root.glob(".iter_*.temporary"):
        with contextlib.suppress(FileNotFoundError):  # another run has just asked to keep it
            found.append((int(mark.stem.removeprefix(".iter_")), mark.stat().st_size > 0))
    return found


def keep(iteration: Path) -> None:
    """Make sure that no run deletes `iteration`. Any other path is left alone."""
    try:
        if (mark := _mark_of(iteration)).exists():
            mark.unlink(missing_ok=True)
    except OSError as error:
        say(f"warning: its run may delete {iteration} ({mark}: {error.strerror}). Copy it.")


def delete_unless_read(iteration: Path) -> None:
    mark = _mark_of(iteration)
    with contextlib.suppress(FileNotFoundError), mark.open("r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error means that the file system has no locks
            if isinstance(error, BlockingIOError | PermissionError):
                return
        (iteration / ".metadata").unlink(missing_ok=True)  # so that no remnant passes for whole
        shutil.rmtree(iteration, ignore_errors=True)
        mark.unlink()


def root_of(folder: Path) -> Path:
    return folder.resolve().parent if _is_iteration(folder) else folder


def hugging_face_files(folder: Path) -> Path | None:
    kept = root_of(folder) / HF_FILES
    return kept if kept.is_dir() else None


def tokenizer_location(name: str | Path) -> str:
    """Return what transformers is to load: a folder, or the plain name of a Hub repository."""
    path, revision = split_revision(str(name))
    if revision or (split_subfolder(path)[1] and not is_local(path)):
        return str(download(str(name), weights=False))
    kept = hugging_face_files(Path(name))
    return str(kept if kept and (kept / "config.json").is_file() else name)


def _mark_of(iteration: Path) -> Path:
    return iteration.parent / f".{iteration.name}.temporary"


def _is_iteration(folder: Path) -> bool:
    return (folder / ".metadata").is_file()
