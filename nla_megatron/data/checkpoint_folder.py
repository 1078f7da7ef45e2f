"""Where things lie in a Megatron checkpoint's folder."""

from pathlib import Path

from nla_megatron.data.hub import download, split_revision
from nla_megatron.errors import InputError

TRACKER = "latest_checkpointed_iteration.txt"
HF_FILES = "huggingface"
"""The folder that keeps the base model's config and tokenizer."""


def holds_checkpoint(folder: str | Path | None) -> bool:
    """Megatron writes the tracker last, so a first save that was killed does not count."""
    return folder is not None and Path(folder, TRACKER).is_file()


def latest(folder: Path) -> Path | None:
    """Return the newest finished iteration in a checkpoint folder, or `folder` if it is one."""
    if _is_iteration(folder):
        return folder
    if not holds_checkpoint(folder):
        return None
    if not _is_iteration(iteration := tracked(folder)):
        raise InputError(
            f"{folder / TRACKER} names {iteration.name}, but {iteration} is not a finished "
            "torch_dist checkpoint. Name an iteration's folder, or convert it with "
            "--ckpt-convert-format."
        )
    return iteration


def tracked(root: Path) -> Path:
    """Return the iteration that the tracker names, in whichever format it was saved."""
    mark = (root / TRACKER).read_text().strip()
    return root / (f"iter_{int(mark):07d}" if mark.isdigit() else mark)


def root_of(folder: Path) -> Path:
    return folder.resolve().parent if _is_iteration(folder) else folder


def hugging_face_files(folder: Path) -> Path | None:
    kept = root_of(folder) / HF_FILES
    return kept if kept.is_dir() else None


def tokenizer_location(name: str | Path) -> str:
    """Return what transformers is to load: `name`, unless it is a checkpoint or a revision."""
    if split_revision(str(name))[1]:
        return str(download(str(name), weights=False))
    kept = hugging_face_files(Path(name))
    return str(kept if kept and (kept / "config.json").is_file() else name)


def _is_iteration(folder: Path) -> bool:
    return (folder / ".metadata").is_file()
