"""The flags that commands and users' scripts share, and the typed settings that they become."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch

from nla_megatron.data.precedence import DEFAULT_INJECT_LAYER, Overrides
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.lora_settings import Lora
from nla_megatron.runtime.layout import LAYER_SPECS, Layout

_SIDECAR_FLAGS: dict[str, dict[str, Any]] = {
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
    "oracle": {"action": "store_true", "help": "inject and prompt as activation oracles do"},
}

TINY = math.ulp(0)
"""As a lower bound, it means above 0."""

INJECTION_FLAGS = ("sidecar", "mode", "inject-layer", "injection-scale", "oracle")


def add_sidecar_arguments(parser: Any, names: tuple[str, ...] = tuple(_SIDECAR_FLAGS)) -> None:
    for name in names:
        parser.add_argument(f"--nla-{name}", **_SIDECAR_FLAGS[name])


def overrides_from(args: Namespace) -> Overrides:
    given = {field.name: f"nla_{field.name}" for field in fields(Overrides)}
    return Overrides(**{name: getattr(args, flag) for name, flag in given.items() if flag in args})


def add_adapter_arguments(parser: Any) -> None:
    parser.add_argument(
        "--nla-adapter-base",
        action="append",
        metavar="[ADAPTER=]MODEL",
        help="the model under a LoRA adapter, where the one that it records is missing. For "
        "adapters with different bases, repeat it with each adapter's name",
    )


def add_pair_arguments(parser: Any) -> None:
    """Those of a command that runs a verbalizer or a reconstructor, and trains neither."""
    add_adapter_arguments(parser)
    parser.add_argument(
        "--nla-fp8",
        action="store_true",
        help="quantize the verbalizer and the reconstructor, for speed and memory. The subject "
        "stays exact",
    )


def add_lora_arguments(parser: Any) -> None:
    add = parser.add_argument
    add("--nla-lora-rank", type=int, metavar="R", help="train LoRA adapters, and freeze the rest")
    add("--nla-lora-alpha", type=float, metavar="A", help="they are scaled by A / R (2R)")
    add(
        "--nla-lora-targets",
        nargs="+",
        metavar="LAYER",
        help="Hugging Face's names, such as q_proj v_proj (all-linear)",
    )
    add_adapter_arguments(parser)


def asks_for_lora(args: Namespace) -> bool:
    return (args.nla_lora_rank, args.nla_lora_alpha, args.nla_lora_targets) != (None, None, None)


def lora_from(args: Namespace, architecture: Architecture) -> Lora | None:
    shape = args.nla_lora_rank, args.nla_lora_alpha, args.nla_lora_targets
    return Lora.of(architecture, *shape, args.seed)


def add_layout_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("parallelism (under torchrun) and precision")
    for kind in ("tensor", "pipeline", "expert"):
        group.add_argument(f"--{kind}-model-parallel-size", type=int, default=1, metavar="N")
    group.add_argument("--sequence-parallel", action="store_true")
    group.add_argument(
        "--distributed-timeout-minutes",
        type=number(float, most=365 * 24 * 60),
        metavar="N",
        help="how long a rank waits for the others (10 to 30, as in torch and Megatron)",
    )
    add_precision_arguments(group)


def add_precision_arguments(group: Any) -> None:
    group.add_argument(
        "--transformer-impl",
        choices=LAYER_SPECS,
        help="default: Transformer Engine if it is installed",
    )
    precision = group.add_mutually_exclusive_group()
    for flag, dtype, note in [
        ("--bf16", torch.bfloat16, "the default on a GPU"),
        ("--fp16", torch.float16, None),
        ("--nla-fp32", torch.float32, "the default on CPU"),
    ]:
        precision.add_argument(flag, dest="dtype", action="store_const", const=dtype, help=note)


def layout_from(args: Namespace) -> Layout:
    return Layout(**{field.name: getattr(args, field.name) for field in fields(Layout)})


def number(kind: type, least: float = TINY, most: float = 2**31 - 1) -> Callable[[str], float]:
    """Return a `type` for argparse that refuses a number outside these bounds."""

    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            bound = "above 0" if least == TINY else f"at least {least:g}"
            raise ArgumentTypeError(f"must be {bound} and at most {most:,}, not {text}")
        return value

    return number
