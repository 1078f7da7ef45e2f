"""The `--nla-` flags that override a sidecar, and settling how a model is injected."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from nla_megatron.console import say
from nla_megatron.errors import InputError
from nla_megatron.formats.sidecar import Sidecar, load_sidecar, parse_scale

DEFAULT_INJECT_LAYER = 1

_FLAGS: dict[str, dict[str, Any]] = {
    "sidecar": {"metavar": "PATH", "help": "a sidecar that beats the model's and the data's"},
    "mode": {"choices": ["replace", "add"], "help": "how a vector is written"},
    "inject-layer": {
        "type": int,
        "metavar": "N",
        "help": f"the block, from 0, on whose output add mode writes ({DEFAULT_INJECT_LAYER})",
    },
    "injection-scale": {
        "metavar": "NORM",
        "help": "the norm that replace mode gives a vector: a number, sqrt_d_model or raw",
    },
    "extract-layer": {
        "type": int,
        "metavar": "K",
        "help": "the block, from 0, whose output the vectors are",
    },
}

INJECTION_FLAGS = ("sidecar", "mode", "inject-layer", "injection-scale")


def add_sidecar_arguments(parser: Any, names: tuple[str, ...] = tuple(_FLAGS)) -> None:
    for name in names:
        parser.add_argument(f"--nla-{name}", **_FLAGS[name])


def sidecar_from_flags(args: Namespace, width: int) -> Sidecar:
    """Return what the flags say, over the file that `--nla-sidecar` names."""
    given = {name: getattr(args, f"nla_{name.replace('-', '_')}", None) for name in _FLAGS}
    scale = given["injection-scale"]
    try:
        norm = None if scale is None else parse_scale(scale, width)
    except ValueError as error:
        raise InputError(f"--nla-injection-scale: {error}") from None
    flags = Sidecar(
        mode=given["mode"],
        inject_layer=given["inject-layer"],
        extract_layer=given["extract-layer"],
        injection_scale=norm,
        scale_is_set=scale is not None,
    )
    return flags.over(load_sidecar(given["sidecar"]) if given["sidecar"] else None)


def check_widths(width: int, *sidecars: Sidecar | None) -> None:
    for recorded in sidecars:
        if recorded and recorded.d_model not in (None, width):
            raise InputError(
                f"the sidecar's vectors are {recorded.d_model} wide, but the model is {width} "
                "wide. Use the model that they were extracted from, or one of its width."
            )


def settle_injection(
    flags: Sidecar, model: Sidecar | None, data: Sidecar | None = None, *, width: int
) -> Sidecar:
    """Merge the sidecars, strongest first, into one whose mode, layer and scale are final."""
    sidecar = flags.over(model).over(data)
    check_widths(width, flags, model, data)
    if sidecar.mode is None and model and model.kind == "dataset":
        raise InputError(
            "this model carries a dataset's sidecar, which does not say how it was trained. "
            "Pass --nla-mode add (as EasyNLA trains) or --nla-mode replace."
        )

    sidecar = replace(sidecar, d_model=width, mode=sidecar.mode or "replace")
    if sidecar.mode == "add":
        if flags.injection_scale is not None and flags.kind is None:
            say("add mode matches the residual's norm, so --nla-injection-scale is ignored.")
        layer = DEFAULT_INJECT_LAYER if sidecar.inject_layer is None else sidecar.inject_layer
        return replace(sidecar, inject_layer=layer, injection_scale=None, scale_is_set=True)
    if flags.inject_layer is not None and flags.kind is None:
        raise InputError("--nla-inject-layer is for add mode. Add --nla-mode add, or drop it.")
    if not sidecar.scale_is_set:
        raise InputError(
            "replace mode needs the norm to give each vector, and no sidecar records one. "
            "Pass --nla-injection-scale with a number, sqrt_d_model or raw."
        )
    return replace(sidecar, inject_layer=None)
