"""Whether a verbalizer, a reconstructor and some data are about the same vectors."""

from typing import Any

from nla_megatron.data.activations import Activations
from nla_megatron.data.precedence import Overrides, merge_sidecars
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar
from nla_megatron.errors import InputError
from nla_megatron.weights.model_source import ModelSource


def check_agreement(
    overrides: Overrides,
    verbalizer: ModelSource,
    reconstructor: ModelSource,
    files: dict[str, Activations],
) -> None:
    width = verbalizer.architecture.width
    of_verbalizer = merge_sidecars(overrides, verbalizer.sidecar, width=width)
    of_reconstructor = reconstructor.sidecar or Sidecar()
    of_data = {path: find_sidecar(path) or Sidecar() for path in files}
    av, ar = f"the verbalizer {verbalizer.name}", f"the reconstructor {reconstructor.name}"

    widths = {path: data.width for path, data in files.items()}
    _agree("width", {av: width, ar: reconstructor.architecture.width} | widths)
    layers = {
        name: x.layers or x.extract_layer for name, x in ({av: of_verbalizer} | of_data).items()
    }
    _agree("layer", layers | {ar: of_reconstructor.layers or reconstructor.layer})
    norms = {path: _norm(sidecar) for path, sidecar in of_data.items()}
    _agree("mse_scale", {ar: _norm(of_reconstructor)} | norms)
    if overrides.injection_scale is None and of_verbalizer.mode != "add":
        scales = {
            name: _scale(sidecar) for name, sidecar in ({av: of_verbalizer} | of_data).items()
        }
        _agree(
            "injection scale", scales, "If the verbalizer's is meant, give --nla-injection-scale."
        )


def _norm(sidecar: Sidecar) -> str | None:
    return _in_words(sidecar.mse_scale) if sidecar.mse_scale or sidecar.mse_is_raw else None


def _scale(sidecar: Sidecar) -> str | None:
    return _in_words(sidecar.injection_scale) if sidecar.scale_is_set else None


def _in_words(norm: float | None) -> str:
    return f"{norm:.4g}" if norm else "raw"


def _agree(what: str, claims: dict[str, Any], advice: str = "Use those of one study.") -> None:
    known = {name: value for name, value in claims.items() if value is not None}
    if len(set(known.values())) > 1:
        each = ", ".join(f"{value} for {name}" for name, value in known.items())
        raise InputError(f"the halves and the data disagree. The {what} is {each}. {advice}")
