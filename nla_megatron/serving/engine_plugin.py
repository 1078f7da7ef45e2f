"""`--nla-inject` for a script that builds one of Megatron's inference engines."""

import functools
from argparse import Namespace

from nla_megatron.compat import engine_seams as seams
from nla_megatron.compat.types import Controller
from nla_megatron.data.sidecar_files import find_sidecar
from nla_megatron.errors import InputError
from nla_megatron.flags import overrides_from
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.builder import Blueprint, complete
from nla_megatron.models.injector import injector_of
from nla_megatron.prompts.markers import settle_marker


@functools.cache
def install() -> None:
    """Equip the engines to come. Nothing more is patched without `--nla-inject`."""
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
        from nla_megatron.generation.engine import lift_requirements

        lift_requirements()


def _refuse_static() -> None:
    if _injecting():
        raise InputError(
            "Megatron's static engine and its Flask /api cannot carry vectors. Build a "
            "DynamicInferenceEngine and call start_text_gen_server, or run `nla-megatron serve`."
        )


def _equip(engine: object, controller: Controller) -> None:
    if (args := _injecting()) is None:
        return
    from nla_megatron.compat.engine import HookedEngine
    from nla_megatron.compat.server_processes import before_listening, tie_coordinator
    from nla_megatron.generation.engine import Engine, equip
    from nla_megatron.serving.server import prepare_front_ends, warn_if_open

    if isinstance(engine, Engine):  # a Verbalizer's, which has all this
        return
    _take_vectors(controller, args)
    contract = equip(HookedEngine.adopt(engine), controller)
    prepare_front_ends(contract, controller, args.load or "megatron")
    tie_coordinator(shielded=False)
    before_listening(warn_if_open)


def _take_vectors(controller: Controller, args: Namespace) -> None:
    """Give the script's model its injector, unless it has one from training or another engine."""
    from megatron.core.utils import unwrap_model

    from nla_megatron.generation.engine_tokenizer import hugging_face_tokenizer

    model = unwrap_model(controller.inference_wrapped_model.model)
    if injector_of(model) is None:
        recorded = find_sidecar(args.load) if args.load else None
        tokenizer, width = hugging_face_tokenizer(controller.tokenizer), model.config.hidden_size
        sidecar = settle_marker(overrides_from(args), recorded, tokenizer, width=width)
        # Only what says where a vector can go: the script has made all else of its model.
        blocks = {"num_layers": model.config.num_layers}
        blocks["hybrid_layer_pattern"] = getattr(args, "hybrid_layer_pattern", None)
        complete(model, Blueprint(Architecture(blocks), injection=sidecar))
