"""Read a model's activations in the browser, token by token. NLA_API_KEY sets a key."""

import os
import socket
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nla_megatron.auditing.scan_folder import FinishedScan
from nla_megatron.errors import InputError
from nla_megatron.explorer.web_app import serve_page
from nla_megatron.explorer.workbench import Workbench
from nla_megatron.flags import (
    add_pair_arguments,
    add_precision_arguments,
    add_sidecar_arguments,
    overrides_from,
)
from nla_megatron.runtime.layout import Layout
from nla_megatron.serving.server import listen, warn_if_open
from nla_megatron.weights.model_source import open_model


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("verbalizer", metavar="VERBALIZER", help="a Hugging Face model, checkpoint or adapter")
    add("--reconstructor", metavar="MODEL", help="also score explanations, and steer by them")
    add("--base-model", metavar="MODEL", help="what reads the text (default: the sidecar's)")
    add("--scan", type=Path, metavar="DIR", help="also list the transcripts that `scan` explained")
    add("--host", default="127.0.0.1", help="(127.0.0.1)")
    add("--port", type=int, default=5100, help="0 takes a free one (5100)")
    add_sidecar_arguments(parser.add_argument_group("the verbalizer's settings"))
    add_pair_arguments(parser)
    add_precision_arguments(parser.add_argument_group("precision and layers"))


def run(args: Namespace) -> None:
    if os.getenv("WORLD_SIZE", "1") != "1":
        raise InputError("explore is one process. Run it without torchrun.")
    scan = FinishedScan(args.scan) if args.scan else None
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    with listen(args.host, args.port, family) as listener:
        warn_if_open(args.host)
        bench = Workbench(
            open_model(args.verbalizer, args.nla_adapter_base, fp8=args.nla_fp8),
            overrides_from(args),
            args.base_model,
            open_model(args.reconstructor, args.nla_adapter_base, fp8=args.nla_fp8)
            if args.reconstructor
            else None,
            Layout(dtype=args.dtype, transformer_impl=args.transformer_impl),
            args.nla_adapter_base,
        )
        serve_page(bench, scan, listener, args.host)
