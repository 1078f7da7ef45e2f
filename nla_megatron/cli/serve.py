"""Serve a model behind Megatron's OpenAI-compatible server. NLA_API_KEY sets an API key."""

import os
from argparse import ArgumentParser, Namespace

from nla_megatron.compat.collector import importing
from nla_megatron.console import is_first_rank, say
from nla_megatron.data.precedence import merge_sidecars
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.flags import (
    INJECTION_FLAGS,
    add_layout_arguments,
    add_pair_arguments,
    add_sidecar_arguments,
    layout_from,
    number,
    overrides_from,
)
from nla_megatron.generation.engine_options import DEFAULT_MAX_LENGTH, EngineOptions
from nla_megatron.generation.generator import check_generates, load_engine
from nla_megatron.prompts.markers import settle_marker
from nla_megatron.serving.server import check_address, serve, start_importing, warn_if_open
from nla_megatron.weights.model_source import open_model

_SIZES: dict[str, tuple[str, type, str]] = {
    "max_length": ("max-seq-length", int, f"tokens of a prompt and answer ({DEFAULT_MAX_LENGTH})"),
    "max_requests": (
        "dynamic-batching-max-requests",
        int,
        "in one step (256 to 1024, or 64 on CPU)",
    ),
    "max_tokens": ("dynamic-batching-max-tokens", int, "in one step (8192, or 1024 on CPU)"),
    "cache_gb": (
        "dynamic-batching-buffer-size-gb",
        float,
        "K/V cache (up to half of what is free)",
    ),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name or folder, a checkpoint or an adapter")
    parser.add_argument("--host", default="127.0.0.1", help="(127.0.0.1)")
    parser.add_argument("--port", type=int, default=5000, help="0 takes a free one (5000)")
    add_sidecar_arguments(parser, (*INJECTION_FLAGS, "extract-layer"))
    engine = parser.add_argument_group("engine")
    for name, (flag, kind, note) in _SIZES.items():
        engine.add_argument(
            f"--inference-{flag}", dest=name, type=number(kind), metavar="N", help=note
        )
    engine.add_argument(
        "--cuda-graph-impl", choices=["local", "none"], default="local", help="(local)"
    )
    engine.add_argument(
        "--nla-shard-logits",
        action="store_true",
        help="sample without gathering logits over tensor-parallel ranks; gives no logprobs",
    )
    add_pair_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    if os.getenv("WORLD_SIZE") != os.getenv("LOCAL_WORLD_SIZE", os.getenv("WORLD_SIZE")):
        raise InputError("serve runs on one node. Start a server on each.")
    if is_first_rank():
        check_address(args.host, args.port)
        start_importing()
    with importing():  # most of transformers
        source = open_model(args.model, args.nla_adapter_base, fp8=args.nla_fp8)
    source.architecture.require("serve", model=source.name)
    check_generates(source)
    width, overrides, sidecar = source.architecture.width, overrides_from(args), None
    if merge_sidecars(overrides, source.sidecar, width=width) == Sidecar():
        say(f"{source.name} has no sidecar, so the server takes text and refuses vectors.")
    else:
        sidecar = settle_marker(overrides, source.sidecar, source.tokenizer, width=width)

    warn_if_open(args.host)
    options = EngineOptions(
        **{name: getattr(args, name) for name in _SIZES},
        cuda_graphs=args.cuda_graph_impl == "local",
        shard_logits=args.nla_shard_logits,
    )
    engine = load_engine(source, layout_from(args), sidecar, options)
    serve(engine, source.name, args.host, args.port)
