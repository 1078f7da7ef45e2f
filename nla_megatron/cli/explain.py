"""Describe each vector of a file, or each token of a text, as JSON Lines."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from functools import partial
from pathlib import Path

from nla_megatron.errors import InputError
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.settings import add_sidecar_arguments, sidecar_from_flags
from nla_megatron.runtime.source import open_model
from nla_megatron.serving.verbalizer import Verbalizer
from nla_megatron.workflows.explain import Decoding, explain, text_vectors, verbalizer_sidecar
from nla_megatron.workflows.results import JSON_LINES, check_output
from nla_megatron.workflows.score import Reconstructor
from nla_megatron.workflows.vectors import FileVectors, check_fit


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("verbalizer", metavar="VERBALIZER", help="a Hugging Face model or a checkpoint")
    add("data", metavar="DATA", nargs="?", help="a file of vectors; DATA@[a:b] takes a slice")
    add("--text", help="explain each token of this text, in place of DATA")
    add("--base-model", metavar="MODEL", help="what reads --text (default: the sidecar's)")
    add("--reconstructor", metavar="MODEL", help="also score each explanation")
    add("--output", type=Path, metavar="FILE", help="with the vectors too (default: stdout)")
    add("--html", type=Path, metavar="FILE", help="also write --text as a page")

    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (1)")
    add("--top-p", type=float, default=1.0, metavar="P", help="(1)")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="(256)")
    add("--seed", type=int, default=0, help="(0)")
    add_sidecar_arguments(parser.add_argument_group("the verbalizer's settings"))
    Layout.add_arguments(parser)


def run(args: Namespace) -> None:
    if (args.data is None) == (args.text is None):
        raise InputError("give either a file of vectors, or --text.")
    if args.text is None and (args.html or args.base_model):
        raise InputError("--html and --base-model go with --text. Drop them for a file of vectors.")
    decoding = Decoding(**{field.name: getattr(args, field.name) for field in fields(Decoding)})
    check_output(args.output, suffixes=JSON_LINES, data=args.data)
    check_output(args.html, suffixes=(".html", ".htm"))

    source = open_model(args.verbalizer)
    sidecar = verbalizer_sidecar(source, sidecar_from_flags(args, source.architecture.width))
    vectors = (
        FileVectors(args.data)
        if args.text is None
        else text_vectors(args.text, args.base_model, sidecar)
    )
    check_fit(vectors, source, (source.sidecar or sidecar).extract_layer)
    explain(
        vectors,
        partial(Verbalizer.from_args, args.verbalizer, args),
        decoding,
        Reconstructor(open_model(args.reconstructor), vectors) if args.reconstructor else None,
        Layout.from_args(args),
        output=args.output,
        page=args.html,
    )
