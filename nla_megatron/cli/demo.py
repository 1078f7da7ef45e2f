"""Train a small verbalizer and read its explanations, with nothing to supply."""

import os
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nla_megatron.data.atomic import check_writable
from nla_megatron.demo import demo
from nla_megatron.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="keep the data and the model in this new folder"
    )


def run(args: Namespace) -> None:
    if "RANK" in os.environ:
        raise InputError("the demo starts its own ranks. Run it without torchrun.")
    if args.output is None:
        with tempfile.TemporaryDirectory(prefix="nla-demo-") as folder:
            demo(Path(folder))
    elif args.output.is_file() or any(args.output.glob("*")):
        raise InputError(f"{args.output} already exists. Remove it, or choose another folder.")
    else:
        check_writable(args.output / "text.txt")
        demo(args.output.resolve())
