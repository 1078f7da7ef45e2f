"""Turn a Hugging Face model into a Megatron checkpoint, or a checkpoint back.

An adapter, or a LoRA run, is written as PEFT loads it.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nla_megatron.console import say
from nla_megatron.data.precedence import merge_sidecars
from nla_megatron.data.report_file import read_report
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.flags import (
    add_adapter_arguments,
    add_layout_arguments,
    add_sidecar_arguments,
    layout_from,
    overrides_from,
)
from nla_megatron.weights.conversion import convert
from nla_megatron.weights.model_source import open_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name or folder, a checkpoint or an adapter")
    parser.add_argument("output", type=Path, help="a new folder, for the other format")
    parser.add_argument("--merge", action="store_true", help="write an adapter as a whole model")
    parser.add_argument(
        "--report", type=Path, metavar="DIR", help="evaluate's report on it, for the model card"
    )
    add_sidecar_arguments(parser)
    add_adapter_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    source = open_model(args.model, args.nla_adapter_base)
    sidecar = merge_sidecars(overrides_from(args), source.sidecar, width=source.architecture.width)
    known = None if sidecar == Sidecar() else sidecar
    report = read_report(args.report) if args.report else None
    kind = convert(source, args.output, layout_from(args), known, merge=args.merge, report=report)
    say(f"wrote {kind} to {args.output}")
