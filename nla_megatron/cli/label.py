"""Have a language model describe the texts that extract read, as data for train and rl."""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from nla_megatron.cli.checks import check_at_least
from nla_megatron.cli.labeller_flags import add_endpoint_arguments, labeller_from
from nla_megatron.errors import InputError
from nla_megatron.flags import add_adapter_arguments, add_layout_arguments
from nla_megatron.generation.requests import Decoding
from nla_megatron.labelling.asking import answers_beside
from nla_megatron.labelling.instruction import DEFAULT_INSTRUCTION, Instruction, read_instruction
from nla_megatron.labelling.label import label
from nla_megatron.labelling.split import Split


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA_DIR", help="the folder that extract wrote")
    add("--output", type=Path, required=True, metavar="DIR", help="new, or an earlier run's")
    add(
        "--labeller",
        required=True,
        metavar="MODEL",
        help="a model to run here, or with --api-base its name at that endpoint",
    )
    add("--limit", type=int, metavar="N", help="label only N rows, as a trial")
    add("--answers", type=Path, metavar="FILE", help="where they are kept (DIR.answers.sqlite)")
    add(
        "--shares",
        type=_shares,
        default="25,25,50",
        metavar="AV,AR,RL",
        help="of the documents, for the verbalizer, the reconstructor and rl (%(default)s)",
    )
    add("--seed", type=int, default=0, help="for the split, and a local labeller's draws (0)")

    asking = parser.add_argument_group("what is asked")
    add = asking.add_mutually_exclusive_group().add_argument
    add(
        "--instruction",
        default=DEFAULT_INSTRUCTION,
        metavar="TEXT",
        help="your own, with {text} where a row's text goes",
    )
    add("--instruction-file", type=Path, metavar="FILE", help="the same, from a file")
    add = asking.add_argument
    add("--answer-start", metavar="TEXT", help="begins a local labeller's answer, before the label")
    add("--stop", metavar="TEXT", help="a label ends before this text")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (1)")
    add("--max-new-tokens", type=int, default=300, metavar="N", help="(300)")
    add_endpoint_arguments(parser)
    add_adapter_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    check_at_least(args, limit=1, max_new_tokens=1)
    if args.api_base is not None and os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("--api-base needs one process. Drop torchrun, and raise --concurrency.")
    file = args.instruction_file
    instruction = Instruction(read_instruction(file) if file else args.instruction, args.stop)
    decoding = Decoding(
        temperature=args.temperature, max_new_tokens=args.max_new_tokens, seed=args.seed
    )
    answers = args.answers or answers_beside(args.output)
    split = Split(shares=args.shares, seed=args.seed, limit=args.limit)
    tags, start = instruction.wants_tags, args.answer_start or ""
    labeller = labeller_from(args, "labeller", decoding, tags=tags, answer_start=start)
    labeller.serving(lambda: label(args.data, args.output, answers, split, instruction, labeller))


def _shares(text: str) -> list[float]:
    try:
        shares = [float(share) for share in text.split(",")]
    except ValueError:
        shares = []
    if len(shares) != 3 or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise ArgumentTypeError(f"must be three numbers, as 25,25,50, not {text!r}")
    return shares
