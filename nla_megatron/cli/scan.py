"""Explain chosen tokens of many texts or chats, for `search` to ask questions of."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from nla_megatron.auditing.choice import RULES, Choice
from nla_megatron.auditing.models import Sources
from nla_megatron.auditing.rows import Sampling
from nla_megatron.auditing.scan import Scan
from nla_megatron.auditing.survey import Selection
from nla_megatron.cli.checks import check_at_least
from nla_megatron.cli.shared_flags import (
    add_corpus_arguments,
    add_sampling_arguments,
    corpus_from,
    decoding_from,
)
from nla_megatron.errors import InputError
from nla_megatron.flags import (
    add_layout_arguments,
    add_pair_arguments,
    add_sidecar_arguments,
    layout_from,
    overrides_from,
)

_MANY: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("verbalizer", metavar="VERBALIZER", help="a Hugging Face model, checkpoint or adapter")
    add("corpus", metavar="CORPUS", nargs="+", help="a file, a folder or a Hub dataset")
    add("--output", type=Path, required=True, metavar="DIR", help="a new folder")
    add("--reconstructor", metavar="MODEL", help="also give each explanation a cosine")
    add("--base-model", metavar="MODEL", help="the subject (default: the sidecar's)")
    add("--minus", metavar="MODEL", help="explain the subject's vectors less this model's")
    add("--vectors", action="store_true", help="store the vectors too")

    add = add_corpus_arguments(parser).add_argument
    add("--id-column", metavar="NAME", help="gives doc_id (default: the file and the row)")
    add("--keep", **_MANY, metavar="COLUMN", help="copy these columns; A.B is a key inside A")
    add("--skip-bad", action="store_true", help="leave out and count rows that cannot be read")

    add = parser.add_argument_group("tokens").add_argument
    add("--at", default="all", metavar="WHERE", help=f"{RULES} (%(default)s)")
    add("--roles", **_MANY, metavar="ROLE", help="whose tokens in a chat (default: all tokens)")
    add("--max-context", type=int, metavar="N", help="most tokens read (the subject's limit)")
    add(
        "--too-long",
        choices=["cut", "skip"],
        default="cut",
        help="read the start of a longer document, or leave it out (%(default)s)",
    )
    add_sampling_arguments(parser)
    add_sidecar_arguments(parser.add_argument_group("the verbalizer's settings"))
    add_pair_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    check_at_least(args, max_context=1, max_new_tokens=1)
    choice = Choice.of(args.at, args.roles)
    sampling = Sampling(decoding_from(args), args.samples, args.seed)
    sources = Sources.open(
        args.verbalizer,
        args.reconstructor,
        base_model=args.base_model,
        minus=args.minus,
        overrides=overrides_from(args),
        adapter_base=args.nla_adapter_base,
        fp8=args.nla_fp8,
    )
    if (longest := args.max_context or sources.longest) > sources.longest:
        raise InputError(f"--max-context is {longest}, but the subject reads {sources.longest}.")
    selection = Selection(
        corpus=corpus_from(args, args.corpus, keep=list(dict.fromkeys(args.keep))),
        tokenizer=sources.subject.tokenizer,
        choice=choice,
        seed=args.seed,
        max_context=longest,
        skips_long=args.too_long == "skip",
        skips_bad=args.skip_bad,
    )
    layout = layout_from(args)
    Scan(sources, selection, sampling, layout, args.output, with_vectors=args.vectors).run()
