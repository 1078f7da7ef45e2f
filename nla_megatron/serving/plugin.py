"""`--nla-inject` for a script that builds one of Megatron's inference engines."""

import functools
from argparse import Namespace
from typing import Any

from nla_megatron.compat import inference as seams
from nla_megatron.errors import InputError


@functools.cache
def install() -> None:
    """Equip the engines to come. Nothing more is imported or patched without `--nla-inject`."""
    seams.before_each_context(_lift_requirements)
    seams.before_each_engine(_equip)
    seams.before_static_serving(_refuse_static)


def _injecting() -> Namespace | None:
    from megatron.training import get_args

    try:
        args = get_args()
    except AssertionError:  # the script parsed no Megatron flags
        return None
    return args if getattr(args, "nla_inject", False) else None


def _lift_requirements() -> None:
    if _injecting():
        from nla_megatron.serving.engine import lift_requirements

        lift_requirements()


def _refuse_static() -> None:
    if _injecting():
        raise InputError(
            "Megatron's static engine and its Flask /api cannot carry vectors. Build a "
            "DynamicInferenceEngine and call start_text_gen_server, or run `nla-megatron serve`."
        )


def _equip(engine: Any, controller: Any) -> None:
    if (args := _injecting()) is None or hasattr(engine, "nla_contract"):
        return
    from nla_megatron.compat.server import before_listening, tie_coordinator
    from nla_megatron.formats.sidecar import find_sidecar
    from nla_megatron.runtime.settings import sidecar_from_flags
    from nla_megatron.serving.engine import equip
    from nla_megatron.serving.server import prepare_front_ends, warn_if_open
    from nla_megatron.serving.settings import serving_sidecar
    from nla_megatron.serving.tokenizer import hugging_face_tokenizer

    recorded = find_sidecar(args.load) if args.load else None
    width = controller.model_config.hidden_size
    tokenizer = hugging_face_tokenizer(controller.tokenizer)
    sidecar = serving_sidecar(sidecar_from_flags(args, width), recorded, tokenizer, width=width)
    equip(engine, controller, sidecar)
    prepare_front_ends(engine.nla_contract)
    tie_coordinator(shielded=False)
    before_listening(warn_if_open)
