"""Score explanations with a reconstructor: cosine, MSE and FVE, beside the FVE when shuffled."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nla_megatron.explaining.score import score
from nla_megatron.flags import (
    add_layout_arguments,
    add_pair_arguments,
    add_sidecar_arguments,
    layout_from,
)
from nla_megatron.weights.model_source import open_model


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "reconstructor", metavar="RECONSTRUCTOR", help="a Hugging Face model, checkpoint or adapter"
    )
    add("data", metavar="DATA", help="vectors and explanations: from explain, extract or your own")
    add("--output", type=Path, metavar="FILE", help="also write each row's scores, as JSON Lines")
    add_sidecar_arguments(parser, ("sidecar",))
    add_pair_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    source = open_model(args.reconstructor, args.nla_adapter_base, fp8=args.nla_fp8)
    score(source, args.data, args.nla_sidecar, args.output, layout_from(args))
