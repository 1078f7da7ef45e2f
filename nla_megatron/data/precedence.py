"""Which setting wins: the user's, then a sidecar that they name, the model's, and the data's."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from nla_megatron.console import say
from nla_megatron.data.oracle import oracle_sidecar
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar
from nla_megatron.data.sidecar_schema import parse_scale
from nla_megatron.errors import InputError
from nla_megatron.injection.plan import Mode

DEFAULT_INJECT_LAYER = 1


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """What a user's flags or arguments say. None leaves a setting to the sidecars."""

    sidecar: str | Path | None = None
    role: Literal["av", "ar"] | None = None
    mode: Mode | None = None
    inject_layer: int | None = None
    injection_scale: float | str | None = None
    extract_layer: int | None = None
    oracle: bool = False
    """Prompt the model as activation oracles are. That beats its own sidecar and the data's."""

    def __post_init__(self) -> None:
        if self.mode not in (None, "replace", "add"):
            raise InputError(f"mode must be 'replace' or 'add', not {self.mode!r}.")


def merge_sidecars(
    overrides: Overrides,
    model: Sidecar | None = None,
    data: Sidecar | None = None,
    *,
    width: int | None,
) -> Sidecar:
    """Take each setting from the first of these that has it. `width` resolves `sqrt_d_model`."""
    try:
        scale = parse_scale(overrides.injection_scale, width)
    except ValueError as error:
        raise InputError(f"--nla-injection-scale: {error}") from None
    typed = Sidecar(
        role=overrides.role,
        mode=overrides.mode,
        inject_layer=overrides.inject_layer,
        extract_layer=overrides.extract_layer,
        injection_scale=scale,
        scale_is_set=overrides.injection_scale is not None,
    )
    named = load_sidecar(overrides.sidecar) if overrides.sidecar else None
    merged = typed.over(named).over(model).over(data)
    if overrides.oracle:
        return typed.over(named).over(oracle_sidecar(merged.extract_layer)).over(merged)
    return merged


def check_widths(width: int, *sidecars: Sidecar | None) -> None:
    for recorded in sidecars:
        if recorded and recorded.d_model not in (None, width):
            raise InputError(
                f"the sidecar's vectors are {recorded.d_model} wide, but the model is {width} "
                "wide. Use the model that they were extracted from, or one of its width."
            )


def settle_injection(
    overrides: Overrides, model: Sidecar | None, data: Sidecar | None = None, *, width: int
) -> Sidecar:
    """Return the merged sidecar, with its mode, layer and scale final."""
    sidecar = merge_sidecars(overrides, model, data, width=width)
    check_widths(width, sidecar, model, data)
    if sidecar.mode is None and model and model.kind == "dataset":
        raise InputError(
            "this model carries a dataset's sidecar, which does not say how it was trained. "
            "Pass --nla-mode add (as EasyNLA trains) or --nla-mode replace."
        )

    sidecar = replace(sidecar, d_model=width, mode=sidecar.mode or "replace")
    if sidecar.mode == "add":
        if overrides.injection_scale is not None and sidecar.injection_scale is not None:
            say("add mode matches the residual's norm, so --nla-injection-scale is ignored.")
        layer = DEFAULT_INJECT_LAYER if sidecar.inject_layer is None else sidecar.inject_layer
        return replace(sidecar, inject_layer=layer, injection_scale=None, scale_is_set=True)
    if overrides.inject_layer is not None:
        if not overrides.sidecar:
            raise InputError("--nla-inject-layer is for add mode. Add --nla-mode add, or drop it.")
        say("replace mode writes the embedding, so --nla-inject-layer is ignored.")
    if not sidecar.scale_is_set:
        raise InputError(
            "replace mode needs the norm to give each vector, and no sidecar records one. "
            "Pass --nla-injection-scale with a number, sqrt_d_model or raw."
        )
    return replace(sidecar, inject_layer=None)
