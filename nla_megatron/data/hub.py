"""Models on the Hugging Face Hub, which are named `org/model[/subfolder][@revision]`."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError
from tqdm import tqdm

from nla_megatron.console import is_first_rank
from nla_megatron.errors import InputError, cause_of

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.yaml"]
_LOG_IN = "It is gated: accept its terms on its page, and log in with `hf auth login`. "


def split_revision(name: str) -> tuple[str, str | None]:
    """A revision is a commit, a tag or a branch. A folder's name is never split."""
    pinned = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)*)@(.+)", name)
    return (pinned[1], pinned[2]) if pinned and not Path(name).exists() else (name, None)


def split_subfolder(name: str) -> tuple[str, str]:
    """Return the repository and the folder inside it, of a name that has no revision."""
    parts = name.split("/")
    return "/".join(parts[:2]), "/".join(filter(None, parts[2:]))


def is_local(name: str) -> bool:
    """Whether `name` is a path, even one that does not exist here."""
    first, *rest = name.split("/")
    is_below_a_folder = len(rest) > 1 and (Path(first).is_dir() or ".." in rest)
    return Path(name).is_dir() or name.startswith(("/", ".", "~")) or is_below_a_folder


def download(name: str, *, weights: bool = True) -> Path:
    """Return a model's folder in the Hub's cache. From the folders above it, only sidecars come."""
    if Path(name).is_file():
        raise InputError(f"{name} is a file. Name the model's folder.")
    path, revision = split_revision(name)
    if is_local(path) and not Path(path).is_dir():
        raise InputError(f"the folder {name} does not exist.")
    repository, inside = split_subfolder(path)
    subfolder = PurePosixPath(inside)
    try:
        # As in transformers, the config names the commit. What has none is not downloaded.
        folder = _config_of(repository, subfolder, revision).parent
        is_quick = not weights or any(folder.glob("*.safetensors"))
        bar: Any = _HiddenBar if is_quick or not is_first_rank() else None
        wanted = [subfolder / pattern for pattern in _SMALL_FILES + ["*.safetensors"] * weights]
        wanted += [above / "nla_meta.yaml" for above in subfolder.parents]
        unwanted = [subfolder / "*/*", subfolder / "consolidated*"]  # Mistral's second copy
        huggingface_hub.snapshot_download(
            repository,
            revision=folder.parts[-1 - len(subfolder.parts)],
            allow_patterns=list(map(str, wanted)),
            ignore_patterns=list(map(str, unwanted)),
            tqdm_class=bar,
            # Given a commit, huggingface-hub 1 would ask for its list of files even when offline.
            local_files_only=huggingface_hub.is_offline_mode(),
        )
        return folder
    except Exception as error:  # the Hub's errors share no base class
        advice = _LOG_IN if isinstance(error, GatedRepoError) else ""
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            advice = f"If the model is in a subfolder, name that, as in {repository}/av. "
        raise InputError(
            f"{name} is not a folder, and it could not be downloaded from Hugging Face. {advice}"
            f"The cause: {cause_of(error)}"
        ) from None


def _config_of(repository: str, subfolder: PurePosixPath, revision: str | None) -> Path:
    """Download a model's config, or else a PEFT adapter's, or an EasyNLA reconstructor's."""
    errors = []
    for name in ("config.json", "adapter_config.json", "ar_meta.json"):
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    repository, str(subfolder / name), revision=revision
                )
            )
        except EntryNotFoundError as error:
            errors.append(error)
    raise errors[0]


class _HiddenBar(tqdm):
    """The Hub's client shows its bars also for files that it has."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)
