"""Describe each vector of a file, or each token of a text, as JSON Lines."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nla_megatron.cli.checks import check_at_least, check_goes_with
from nla_megatron.cli.shared_flags import add_sampling_arguments, decoding_from
from nla_megatron.console import say
from nla_megatron.data.chats import read_chat
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.explaining.directions import (
    HOW_TO_READ,
    WHAT_SCORES_MEAN,
    Directions,
    read_directions,
)
from nla_megatron.explaining.explain import explain, subject_of, verbalizer_sidecar
from nla_megatron.explaining.score import Scoring
from nla_megatron.flags import (
    add_layout_arguments,
    add_pair_arguments,
    add_sidecar_arguments,
    layout_from,
    number,
    overrides_from,
)
from nla_megatron.generation.requests import check_samples
from nla_megatron.results.records import JSON_LINES, check_output
from nla_megatron.results.vectors import (
    FileVectors,
    Repeated,
    TextVectors,
    Vectors,
    check_fit,
    check_width,
)
from nla_megatron.weights.model_source import ModelSource, open_model

AROUND_ROWS = 4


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

    add = parser.add_argument_group("probes, steering vectors and SAE features").add_argument
    add("--directions", action="store_const", const=True, help="DATA holds these, with names")
    add("--names", nargs="+", metavar="NAME", help="only these, as refusal or W_dec[17]")
    add("--around", metavar="DATA", help="also add each to typical activations from this file")
    add("--around-rows", type=int, metavar="N", help=f"how many of them ({AROUND_ROWS})")
    add("--strength", type=number(float), metavar="S", help="times an activation's norm (1)")

    add_sampling_arguments(parser)
    add_sidecar_arguments(parser.add_argument_group("the verbalizer's settings"))
    add_pair_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    _check(args)
    decoding, layout = decoding_from(args), layout_from(args)
    check_samples(args.samples, decoding)
    source, overrides = (
        open_model(args.verbalizer, args.nla_adapter_base, fp8=args.nla_fp8),
        overrides_from(args),
    )
    sidecar = verbalizer_sidecar(source, overrides)
    given = _vectors(args, source, sidecar)
    layer = given.layer if overrides.extract_layer is None else overrides.extract_layer
    source = source.at_layer(layer)
    check_fit(given, source, (source.sidecar or sidecar).extract_layer)
    vectors = Repeated(given, args.samples) if args.samples > 1 else given
    scoring = None
    if args.reconstructor:
        scoring = Scoring(
            open_model(args.reconstructor, args.nla_adapter_base, fp8=args.nla_fp8).at_layer(layer),
            vectors,
        )
    if isinstance(given, TextVectors):
        given.read(layout)
    explain(
        vectors, source, overrides, decoding, scoring, layout, output=args.output, page=args.html
    )
    if args.directions:
        say(HOW_TO_READ + (f" {WHAT_SCORES_MEAN}" if scoring else ""))


def _check(args: Namespace) -> None:
    if [args.data, args.text, args.chat].count(None) != 2:
        raise InputError("give either a file of vectors, or --text, or --chat.")
    if args.data is not None and (args.html or args.base_model):
        raise InputError("--html and --base-model go with --text. Drop them for a file of vectors.")
    if args.data is None and args.directions:
        raise InputError("--directions goes with a file of vectors. Drop it for a text.")
    check_goes_with(args, "directions", "names", "around")
    check_goes_with(args, "around", "around_rows", "strength")
    check_at_least(args, around_rows=1)
    for data in filter(None, (args.data, args.chat, args.around)):
        check_output(args.output, suffixes=JSON_LINES, data=data)
    check_output(args.output, suffixes=JSON_LINES)
    check_output(args.html, suffixes=(".html", ".htm"))


def _vectors(args: Namespace, source: ModelSource, sidecar: Sidecar) -> Vectors:
    if args.data is None:
        text = read_chat(args.chat) if args.chat else args.text
        return TextVectors(text, *subject_of(args.base_model, sidecar, args.nla_adapter_base))
    if not args.directions:
        return FileVectors(args.data)
    named = read_directions(args.data, source.architecture.width, args.names)
    around = FileVectors(args.around) if args.around else None
    if around:
        check_width(around, source)
    return Directions(args.data, named, around, args.around_rows or AROUND_ROWS, args.strength or 1)
