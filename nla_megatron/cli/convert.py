"""Turn a Hugging Face model into a Megatron checkpoint, or a checkpoint back."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nla_megatron.console import say
from nla_megatron.formats.sidecar import Sidecar
from nla_megatron.runtime.converting import convert
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.settings import add_sidecar_arguments, sidecar_from_flags
from nla_megatron.runtime.source import open_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name or folder, or a Megatron checkpoint")
    parser.add_argument("output", type=Path, help="a new folder, for the other format")
    add_sidecar_arguments(parser)
    Layout.add_arguments(parser)


def run(args: Namespace) -> None:
    source = open_model(args.model)
    sidecar = sidecar_from_flags(args, source.architecture.width).over(source.sidecar)
    convert(source, args.output, Layout.from_args(args), None if sidecar == Sidecar() else sidecar)
    say(f"wrote a {'Hugging Face model' if source.checkpoint else 'checkpoint'} to {args.output}")
