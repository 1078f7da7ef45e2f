"""Ask a finished scan how often its explanations say something, and in which group."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nla_megatron.auditing.detectors import Judge, Pattern
from nla_megatron.auditing.exports import write_workspace_bench
from nla_megatron.auditing.scan_folder import FinishedScan
from nla_megatron.auditing.search import Search
from nla_megatron.auditing.tally import documents_by_group
from nla_megatron.cli.checks import check_at_least, check_goes_with, given
from nla_megatron.cli.labeller_flags import (
    ENDPOINT_SETTINGS,
    add_endpoint_arguments,
    labeller_from,
)
from nla_megatron.console import is_first_rank, say
from nla_megatron.errors import InputError
from nla_megatron.flags import add_adapter_arguments, add_layout_arguments
from nla_megatron.generation.requests import Decoding
from nla_megatron.labelling.asking import answers_beside
from nla_megatron.results.records import JSON_LINES, check_output

JUDGE_MAX_TOKENS = 1024


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("scan", type=Path, metavar="DIR", help="a folder that `scan` wrote")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--regex", metavar="PATTERN", help="a hit matches this; start it with (?i) to ignore case")
    add("--ask", metavar="QUESTION", help="or --judge answers yes to this, with a quote")
    add("--contrast", action="store_const", const=True, help="or find words that mark a group")

    add = parser.add_argument
    add("--by", metavar="COLUMN", help="the groups: a column that the scan kept, or corpus")
    add("--min-samples", type=int, metavar="N", help="of a token, that must be hits (1)")
    add("--html", type=Path, metavar="FILE", help="write a page of hits in their transcripts")
    add("--hits", type=Path, metavar="FILE", help="write every hit, as .jsonl or .csv")
    add("--workspace-bench", type=Path, metavar="FILE", help="write the scan for that benchmark")

    add = parser.add_argument_group("the judge").add_argument
    add("--judge", metavar="MODEL", help="a local model, or with --api-base a hosted one")
    add("--judge-max-tokens", type=int, metavar="N", help=f"of one answer ({JUDGE_MAX_TOKENS})")
    add("--answers", type=Path, metavar="FILE", help="keeps its answers (DIR.answers.sqlite)")
    add_endpoint_arguments(parser)
    add_adapter_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    _check(args)
    scan = FinishedScan(args.scan)
    search = Search(
        scan=scan,
        documents=documents_by_group(scan, args.by),
        by=args.by,
        min_samples=args.min_samples or 1,
        page=args.html,
        hits_file=args.hits,
    )
    if args.workspace_bench and is_first_rank():
        write_workspace_bench(scan, search.documents, args.workspace_bench)
        say(f"wrote the scan to {args.workspace_bench}")
    if args.ask is not None:
        _ask(args, search)
    elif args.regex is not None and is_first_rank():
        search.run(Pattern(args.regex))
    elif args.contrast and is_first_rank():
        search.contrast()


def _check(args: Namespace) -> None:
    check_at_least(args, min_samples=1, judge_max_tokens=1)
    check_goes_with(args, "judge", "ask", "judge_max_tokens", "answers", "api_base")
    check_goes_with(args, "judge", "nla_adapter_base", *ENDPOINT_SETTINGS)
    check_goes_with(args, "ask", "judge")
    check_goes_with(args, "by", "contrast")
    needs_one = given(args, "by", "min_samples", "html", "hits") or not args.workspace_bench
    if needs_one and not given(args, "regex", "ask", "contrast"):
        raise InputError("give a question: --regex PATTERN, --ask QUESTION or --contrast.")
    check_output(args.html, suffixes=(".html", ".htm"))
    check_output(args.hits, suffixes=(*JSON_LINES, ".csv"))
    check_output(args.workspace_bench, suffixes=JSON_LINES)


def _ask(args: Namespace, search: Search) -> None:
    # Several hosted models refuse any temperature but 1.
    decoding = Decoding(
        temperature=1.0 if args.api_base else 0.0,
        max_new_tokens=args.judge_max_tokens or JUDGE_MAX_TOKENS,
        seed=0,
    )
    labeller = labeller_from(args, "judge", decoding)

    def work() -> None:
        with Judge(args.ask, labeller, args.answers or answers_beside(args.scan)) as judge:
            search.run(judge)

    labeller.serving(work)
