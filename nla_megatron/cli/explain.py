"""Describe each vector of a file, or each token of a text, as JSON Lines."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nla_megatron.data.chats import read_chat
from nla_megatron.errors import InputError
from nla_megatron.explaining.explain import explain, text_vectors, verbalizer_sidecar
from nla_megatron.explaining.score import Scoring
from nla_megatron.flags import (
    add_adapter_arguments,
    add_layout_arguments,
    add_sidecar_arguments,
    layout_from,
    overrides_from,
)
from nla_megatron.generation.requests import Decoding
from nla_megatron.results.records import JSON_LINES, check_output
from nla_megatron.results.vectors import FileVectors, check_fit
from nla_megatron.weights.model_source import open_model


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("verbalizer", metavar="VERBALIZER", help="a Hugging Face model, checkpoint or adapter")
    add("data", metavar="DATA", nargs="?", help="a file of vectors; DATA@[a:b] takes a slice")
    add("--text", help="explain each token of this text, in place of DATA")
    add("--chat", type=Path, metavar="FILE", help="or of the messages in this JSON file")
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
    add_adapter_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    if [args.data, args.text, args.chat].count(None) != 2:
        raise InputError("give either a file of vectors, or --text, or --chat.")
    if args.data is not None and (args.html or args.base_model):
        raise InputError("--html and --base-model go with --text. Drop them for a file of vectors.")
    decoding = Decoding(
        temperature=args.temperature,
        top_p=args.top_p,
        max_new_tokens=args.max_new_tokens,
        seed=args.seed,
    )
    check_output(args.output, suffixes=JSON_LINES, data=args.data or args.chat)
    check_output(args.html, suffixes=(".html", ".htm"))

    source, overrides = open_model(args.verbalizer, args.nla_adapter_base), overrides_from(args)
    sidecar = verbalizer_sidecar(source, overrides)
    text = read_chat(args.chat) if args.chat else args.text
    vectors = (
        FileVectors(args.data) if text is None else text_vectors(text, args.base_model, sidecar)
    )
    check_fit(vectors, source, (source.sidecar or sidecar).extract_layer)
    explain(
        vectors,
        source,
        overrides,
        decoding,
        Scoring(open_model(args.reconstructor, args.nla_adapter_base), vectors)
        if args.reconstructor
        else None,
        layout_from(args),
        output=args.output,
        page=args.html,
    )
