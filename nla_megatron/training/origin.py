"""What a run was started with, and whether a command that resumes it says the same."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from nla_megatron.data.atomic import atomic_file
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.weights.model_source import ModelSource, open_model

FORMAT_VERSION = 1
FILE = "run.json"

_ROLES = {"av": "a verbalizer", "ar": "a reconstructor", None: None}
_LAYER = "the vectors' layer"


@dataclass(frozen=True)
class Origin:
    data: dict[str, Any]
    """What the data's sidecar said. Flags, or the model's sidecar, may have beaten it."""
    model: str | None = None
    checksum: str | None = None

    @classmethod
    def of(cls, data: Sidecar | None, model: ModelSource | None) -> Self:
        return cls(_claims(data), *((model.name, model.checksum) if model else ()))

    @classmethod
    def load(cls, root: Path) -> Self | None:
        if not (file := root / FILE).is_file():
            return None
        try:
            values = json.loads(file.read_bytes())
            if values.pop("format_version") > FORMAT_VERSION:
                raise ValueError("it is from a later release of nla-megatron")
            return cls(**values)
        except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(
                f"cannot read {file}: {error}. Delete it to resume unchecked."
            ) from None

    def save(self, root: Path) -> None:
        with atomic_file(root / FILE) as scratch:
            values = {"format_version": FORMAT_VERSION} | asdict(self)
            scratch.write_text(json.dumps(values, indent=1))


def check_resume(
    root: Path,
    run: Sidecar,
    flags: Sidecar,
    data: Sidecar | None,
    model: str | None,
    adapter_base: str | None,
) -> Origin:
    """Refuse a flag, changed data or another starting `model` that contradicts the `run`."""
    trained, typed, now = _claims(run), _claims(flags), _claims(data)
    # A run that recorded no origin may have had flags that beat its data, but hardly on the layer.
    origin = Origin.load(root) or Origin(now | {_LAYER: trained.get(_LAYER)})
    changes = [
        f"{name} is {was!r}, but the {'flags say' if name in typed else 'data says'} {new!r}"
        for name, was in trained.items()
        if (new := typed.get(name, now.get(name, was))) != was
        and (name in typed or new != origin.data.get(name))
    ]
    # Under its old name it need not be there any more, and under a new one it may have been moved.
    is_another = origin.checksum and model not in (origin.model, str(root))
    if model and is_another and open_model(model, adapter_base).checksum != origin.checksum:
        changes.append(f"the starting model is {origin.model!r}, but the flags say {model!r}")
    if changes:
        raise InputError(
            f"{root} holds a run in which {'; '.join(changes)}. Repeat its data and flags to "
            f"resume it. To start anew from its weights, pass --nla-hf-model {root} and --save "
            "elsewhere."
        )
    return origin


def _claims(sidecar: Sidecar | None) -> dict[str, Any]:
    """Return the settings that a sidecar records, by their names in a message."""
    sidecar = sidecar or Sidecar()
    scale = (sidecar.injection_scale or "raw") if sidecar.scale_is_set else None
    claims = {
        "the role": _ROLES[sidecar.role],
        _LAYER: sidecar.extract_layer,
        "the vectors' base model": sidecar.base_model,
        "the mode": sidecar.mode,
        "the injection layer": sidecar.inject_layer,
        "the injection scale": None if sidecar.mode == "add" else scale,
        "the verbalizer's template": sidecar.av_template,
        "the reconstructor's template": sidecar.ar_template,
    }
    return {name: value for name, value in claims.items() if value is not None}
