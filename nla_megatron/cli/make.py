"""Make a pair for a model, and judge it. The same command goes on after a kill."""

import os
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from pathlib import Path

import torch

from nla_megatron.cli import BEGAN, run_command
from nla_megatron.cli.checks import check_goes_with, flag_of, given
from nla_megatron.cli.extract import parse_layers, reconstructor_template
from nla_megatron.cli.shared_flags import add_corpus_arguments, corpus_from
from nla_megatron.compat.collector import importing
from nla_megatron.compat.devices import prepare_machine
from nla_megatron.compat.version import require_megatron
from nla_megatron.errors import InputError
from nla_megatron.flags import add_adapter_arguments, add_layout_arguments, layout_from, number
from nla_megatron.making.recipe import Recipe
from nla_megatron.models.sizes import parameters_of
from nla_megatron.weights.model_source import named_bases, open_model

TAKES_FLAG_FILES = True
STEPS = ("extract", "label", "train", "rl", "evaluate")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, or a Megatron checkpoint")
    add("corpus", metavar="CORPUS", nargs="*", help="as for extract (the model writes its own)")
    add("--output", type=Path, required=True, metavar="DIR", help="new, or a run's to go on with")
    add("--minutes", type=number(float), default=10, metavar="N", help="for all of it (10)")
    add(
        "--layer",
        type=parse_layers,
        metavar="K[,K...]",
        help="the block to read, from 0. Several get one pair (two thirds of the depth)",
    )
    add("--seed", type=number(int, 0, 2**30), default=0, metavar="N", help="(0)")
    add("--labeller", metavar="MODEL", help="as for label (the text's end is the label)")
    add("--api-base", metavar="URL", help="the labeller's OpenAI-compatible endpoint")
    add = add_corpus_arguments(parser).add_argument
    add("--id-column", metavar="NAME", help="rows with one id are held out together")

    add = parser.add_argument_group(
        "the recipe (with a small model's defaults on a GPU)"
    ).add_argument
    for field in fields(Recipe):
        about, kind = field.metadata, type(field.default)
        text = reconstructor_template if field.name == "reconstructor_template" else str
        add(
            flag_of(field.name),
            type=text if kind is str else number(kind, about["least"], min(about["most"], 10**9)),
            choices=about.get("choices"),
            metavar=None if "choices" in about else "TEXT" if kind is str else "N",
            help=about["help"] + f" ({field.default})" * (field.default != ""),
        )
    add = parser.add_argument_group("more flags for a step, as --rl-flags='--seed 3'").add_argument
    for step in STEPS:
        add(f"--{step}-flags", type=_words, default=[], metavar="FLAGS")
    add_adapter_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    check_goes_with(args, "labeller", "api_base")
    if args.api_base and os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("--api-base needs one process. Drop torchrun, or use a local --labeller.")
    # To a later step, a base without a name would be the pair's.
    bases = named_bases(args.model, args.nla_adapter_base)
    with importing():  # most of transformers
        source = open_model(args.model, args.nla_adapter_base)
        if args.labeller and not args.api_base:
            open_model(args.labeller, bases)
    prepare_machine()
    require_megatron("make")
    from nla_megatron.making.commands import Order
    from nla_megatron.making.make import Maker

    layers = args.layer or [2 * source.architecture.blocks // 3]
    recipe = Recipe.of(
        given(args, *(field.name for field in fields(Recipe))),
        parameters_of(source.architecture),
        layers=len(layers),
        on_gpu=torch.cuda.is_available(),
        has_corpus=bool(args.corpus),
        has_labeller=bool(args.labeller),
    )
    order = Order(
        source=source,
        adapter_bases=bases,
        corpus=corpus_from(args, args.corpus) if args.corpus else None,
        output=args.output,
        layers=layers,
        minutes=args.minutes,
        seed=args.seed,
        labeller=args.labeller,
        api_base=args.api_base,
        recipe=recipe,
        layout=layout_from(args),
        more_flags={step: getattr(args, f"{step}_flags") for step in STEPS},
    )
    Maker(order, run_command, BEGAN).run()


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ArgumentTypeError(f"cannot read {text!r}: {error}") from None
