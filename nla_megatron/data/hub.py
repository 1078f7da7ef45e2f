"""Models on the Hugging Face Hub, which are named `org/model` or `org/model@revision`."""

import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError
from tqdm import tqdm

from nla_megatron.console import is_first_rank
from nla_megatron.errors import InputError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.yaml"]


def split_revision(name: str) -> tuple[str, str | None]:
    """A revision is a commit, a tag or a branch. A folder's name is never split."""
    pinned = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)@(.+)", name)
    return (pinned[1], pinned[2]) if pinned and not Path(name).exists() else (name, None)


def download(name: str, *, weights: bool = True) -> Path:
    """Return the folder, in the Hub's cache, of a model's files."""
    if Path(name).is_file():
        raise InputError(f"{name} is a file. Name the model's folder.")
    repository, revision = split_revision(name)
    if name.startswith(("/", ".", "~")) or repository.count("/") > 1:
        raise InputError(f"the folder {name} does not exist.")
    try:
        # As in transformers, the config names the commit. What has none is not downloaded.
        folder = _config_of(repository, revision).parent
        is_quick = not weights or any(folder.glob("*.safetensors"))
        bar: Any = _HiddenBar if is_quick or not is_first_rank() else None
        huggingface_hub.snapshot_download(
            repository,
            revision=folder.name,
            allow_patterns=_SMALL_FILES + ["*.safetensors"] * weights,
            ignore_patterns=["*/*", "consolidated*"],  # Mistral's second copy of its weights
            tqdm_class=bar,
        )
        return folder
    except Exception as error:  # the Hub's errors share no base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{name} is not a folder, and Hugging Face did not serve a model of that name: {cause}"
        ) from None


def _config_of(repository: str, revision: str | None) -> Path:
    """Download a model's config, or else a PEFT adapter's, or an EasyNLA reconstructor's."""
    errors = []
    for name in ("config.json", "adapter_config.json", "ar_meta.json"):
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
        except EntryNotFoundError as error:
            errors.append(error)
    raise errors[0]


class _HiddenBar(tqdm):
    """The Hub's client shows its bars also for files that it has."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)
