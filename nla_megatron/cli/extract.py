"""Write a model's activations on your text, labelled, as training data for both halves."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path

from nla_megatron.cli.checks import check_at_least, check_goes_with, flag_of
from nla_megatron.cli.shared_flags import add_corpus_arguments, corpus_from
from nla_megatron.compat.collector import importing
from nla_megatron.data.messages import checked_role
from nla_megatron.data.precedence import merge_sidecars
from nla_megatron.data.sidecar import LAYER_FIELD
from nla_megatron.errors import InputError
from nla_megatron.extraction.extract import extract
from nla_megatron.extraction.picking import Picking
from nla_megatron.flags import (
    add_adapter_arguments,
    add_layout_arguments,
    add_sidecar_arguments,
    layout_from,
    number,
    overrides_from,
)
from nla_megatron.prompts.templates import DEFAULT_AR_TEMPLATE, DEFAULT_AV_TEMPLATE, fill
from nla_megatron.weights.model_source import open_model

POSITIONS, MIN_CONTEXT, MAX_CONTEXT, LABEL_TOKENS = 10, 8, 2048, 8


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, or a Megatron checkpoint")
    add(
        "text",
        metavar="TEXT",
        nargs="+",
        help="a file, a folder or a Hub dataset; TEXT@[a:b] takes a slice",
    )
    add("--output", type=Path, required=True, metavar="DIR", help="a new folder")
    add(
        "--nla-extract-layer",
        dest="layers",
        type=parse_layers,
        metavar="K[,K...]",
        help="the block to read, from 0. Several get a folder each, or with {layer} in "
        "--prompt-template one set of files",
    )

    add = add_corpus_arguments(parser).add_argument
    add("--id-column", metavar="NAME", help="rows with one id are held out together")
    add("--held-out", type=float, default=0.1, metavar="SHARE", help="of the documents (0.1)")
    add("--seed", type=int, default=0, help="for the split and the positions (0)")

    add = parser.add_argument_group("positions").add_argument
    add(
        "--positions-per-document",
        type=int,
        metavar="N",
        help=f"drawn at random ({POSITIONS}; with --label-column, the last token alone)",
    )
    add("--min-context", type=int, metavar="N", help=f"fewest tokens read ({MIN_CONTEXT})")
    add("--max-context", type=int, metavar="N", help=f"most tokens read ({MAX_CONTEXT})")
    add("--whole-words", action="store_true", help="only tokens that are a whole word")
    add("--roles", type=_roles, metavar="R[,R...]", help="whose words in a chat (everyone's)")

    add = parser.add_argument_group("labels").add_argument
    add("--label-column", metavar="NAME", help="the column of explanations")
    add("--label-tokens", type=int, metavar="N", help=f"or the last N tokens ({LABEL_TOKENS})")
    add("--nearest-first", action="store_true", help="those tokens in reverse order")
    add("--shortest-label", type=int, metavar="N", help="or from N to that many, at random")
    add(
        "--show-whitespace",
        action="store_true",
        help="write a last line break or space: \\n, _",
    )
    add("--continuation-tokens", type=int, metavar="N", help="then an arrow, and the next N tokens")
    add("--continuation-share", type=number(float, most=1), metavar="SHARE", help="of labels (1)")
    add(
        "--continuation-from",
        choices=["subject", "text"],
        help="the model's own, greedy, or those that follow in the text (subject)",
    )

    recorded = parser.add_argument_group("recorded for training")
    recorded.add_argument(
        "--prompt-template",
        default=DEFAULT_AV_TEMPLATE,
        metavar="TEXT",
        help="the verbalizer's prompt (%(default)s)",
    )
    recorded.add_argument(
        "--reconstructor-template",
        type=reconstructor_template,
        default=DEFAULT_AR_TEMPLATE,
        metavar="TEXT",
        help="the reconstructor's prompt (%(default)s)",
    )
    add_sidecar_arguments(recorded, ("mode", "injection-scale"))
    add_adapter_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    _check(args)
    with importing():  # most of transformers
        source = open_model(args.model, args.nla_adapter_base)
    corpus = corpus_from(args, args.text, label_column=args.label_column)
    picking = _picking(args, limit=source.architecture.positions)
    flags = merge_sidecars(overrides_from(args), width=source.architecture.width)
    sidecar = replace(
        flags, av_template=args.prompt_template, ar_template=args.reconstructor_template
    )
    extract(source, args.layers, corpus, picking, sidecar, args.output, layout_from(args))


def parse_layers(text: str) -> list[int]:
    try:
        return sorted({int(number) for number in text.split(",")})
    except ValueError:
        raise ArgumentTypeError(f"must be a block, or several as 5,10,15, not {text!r}") from None


def reconstructor_template(text: str) -> str:
    before, *others = fill(text, explanation="\0").split("\0")
    if len(others) != 1 or not (before + others[0]).strip() or LAYER_FIELD.search(text):
        raise ArgumentTypeError(
            "must have {explanation} once, some text beside it, and no {layer}, as in "
            "'... {explanation}'"
        )
    return text


def _roles(text: str) -> tuple[str, ...]:
    try:
        return tuple(sorted(set(map(checked_role, text.split(",")))))
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None


def _check(args: Namespace) -> None:
    if args.layers is None:
        raise InputError("name the block to read, counting from 0, with --nla-extract-layer K.")
    check_at_least(args, positions_per_document=1, min_context=1, max_context=1, label_tokens=1)
    if not 0 <= args.held_out < 1:
        raise InputError(f"--held-out is {args.held_out}. Give a share from 0 to under 1, as 0.1.")
    if args.label_column and (args.label_tokens or args.nearest_first):
        raise InputError(
            "--label-column gives the labels. Drop --label-tokens and --nearest-first."
        )
    check_at_least(args, shortest_label=1, continuation_tokens=1)
    check_goes_with(args, "continuation_tokens", "continuation_share", "continuation_from")
    for name in ("shortest_label", "show_whitespace", "continuation_tokens"):
        if args.label_column and getattr(args, name):
            raise InputError(f"--label-column gives the labels. Drop {flag_of(name)}.")
    if args.show_whitespace and args.nearest_first:
        raise InputError("--nearest-first has no text's end to show. Drop --show-whitespace.")
    if (args.shortest_label or 0) > (longest := args.label_tokens or LABEL_TOKENS):
        raise InputError(
            f"--shortest-label {args.shortest_label} is over --label-tokens {longest}."
        )
    by_subject = args.continuation_tokens and args.continuation_from != "text"
    if by_subject and args.expert_model_parallel_size > 1:
        raise InputError("the subject's continuations need --expert-model-parallel-size 1.")
    if args.nla_mode == "add" and args.nla_injection_scale is not None:
        raise InputError("add mode takes raw vectors. Drop --nla-injection-scale.")


def _picking(args: Namespace, limit: int) -> Picking:
    positions = args.positions_per_document or (None if args.label_column else POSITIONS)
    longest = args.max_context or min(MAX_CONTEXT, limit)
    shortest = args.min_context or min(MIN_CONTEXT if positions else 1, longest)
    if longest > limit:
        raise InputError(f"--max-context is {longest}, but {args.model} reads at most {limit}.")
    if shortest > longest:
        raise InputError(f"--min-context {shortest} is over --max-context {longest}. Lower it.")
    return Picking(
        positions_per_document=positions,
        min_context=shortest,
        max_context=longest,
        whole_words=args.whole_words,
        label_tokens=args.label_tokens or LABEL_TOKENS,
        nearest_first=args.nearest_first,
        held_out=args.held_out,
        id_column=args.id_column,
        seed=args.seed,
        roles=args.roles,
        shortest_label=args.shortest_label,
        show_whitespace=args.show_whitespace or None,
        continuation_tokens=args.continuation_tokens,
        continuation_share=args.continuation_tokens and (args.continuation_share or 1.0),
        continuation_from=args.continuation_tokens and (args.continuation_from or "subject"),
    )
