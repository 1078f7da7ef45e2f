"""Score explanations with a reconstructor: cosine, MSE and FVE, beside the FVE when shuffled."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.settings import add_sidecar_arguments, sidecar_from_flags
from nla_megatron.runtime.source import open_model
from nla_megatron.workflows.score import score


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("reconstructor", metavar="RECONSTRUCTOR", help="a Hugging Face model or a checkpoint")
    add("data", metavar="DATA", help="vectors and explanations: from explain, extract or your own")
    add("--output", type=Path, metavar="FILE", help="also write each row's scores, as JSON Lines")
    add_sidecar_arguments(parser, ("sidecar",))
    Layout.add_arguments(parser)


def run(args: Namespace) -> None:
    source = open_model(args.reconstructor)
    flags = sidecar_from_flags(args, source.architecture.width)
    score(source, args.data, flags, args.output, Layout.from_args(args))
