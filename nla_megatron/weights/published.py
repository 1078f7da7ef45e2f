"""What the files of published pairs do not record. docs/published.md lists the same pairs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from nla_megatron.data.hub import is_local, split_revision, split_subfolder
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import NAME, load_sidecar
from nla_megatron.weights.peft_folder import as_easy_nla_reads


@dataclass(frozen=True)
class Published:
    base: str | None = None
    """The model that the repository's verbalizer adapters were trained on."""
    verbalizer: Sidecar | None = None
    """Fills the gaps in a verbalizer's own sidecar."""


_EASY_NLA = Sidecar(mode="add", inject_layer=1, special_tokens=False)
_NO_THINKING = replace(_EASY_NLA, thinking=False)
PUBLISHED = {
    "asher577/nla-qwen-3-8b": Published("asher577/nla-warmstart-2x/av", _EASY_NLA),
    "asher577/nla-warmstart-2x": Published(verbalizer=_EASY_NLA),
    "syvb/nanonla-qwen3-8b-l24-rl-lora": Published("syvb/nanonla-qwen3-8b-L24-av", _EASY_NLA),
    "syvb/nanonla-qwen3-8b-l24-av": Published(verbalizer=_EASY_NLA),
    "agu18dec/qwen3.6-27b-all-layer-nla-rl2000": Published("Qwen/Qwen3.6-27B", _NO_THINKING),
    "ceselder/qwen3.6-27b-nla-rl": Published("ceselder/qwen3.6-27b-nla-rl/av_base", _NO_THINKING),
}
"""By repository, in lower case, since the Hub ignores case."""


def published(name: str) -> Published:
    repository, _ = split_subfolder(split_revision(name)[0])
    return Published() if is_local(name) else PUBLISHED.get(repository.lower(), Published())


def completed_sidecar(
    name: str, folder: Path, own: Sidecar | None, *, is_reconstructor: bool
) -> Sidecar | None:
    """Return the sidecar of a model from the Hub, where both halves may share one at the top."""
    if is_local(name):
        return own
    role: Literal["av", "ar"] = "ar" if is_reconstructor else "av"
    depth = len(Path(split_subfolder(split_revision(name)[0])[1]).parts)
    for file in (above / NAME for above in folder.parents[:depth]):
        if own is None and file.is_file():
            shared = load_sidecar(file)
            if shared.kind == "dataset" or shared.role in (None, role):
                own = as_easy_nla_reads(replace(shared, role=role))
    return own.over(published(name).verbalizer) if own and not is_reconstructor else own
