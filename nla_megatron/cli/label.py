"""Have a language model describe the texts that extract read, as data for train and rl."""

import json
import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from nla_megatron.console import is_first_rank
from nla_megatron.errors import InputError
from nla_megatron.flags import add_layout_arguments, layout_from
from nla_megatron.generation.requests import Decoding
from nla_megatron.weights.model_source import open_model
from nla_megatron.workflows.labelling.allotment import Split
from nla_megatron.workflows.labelling.endpoint_client import Endpoint
from nla_megatron.workflows.labelling.endpoint_labeller import EndpointLabeller
from nla_megatron.workflows.labelling.instruction import (
    DEFAULT_INSTRUCTION,
    Instruction,
    read_instruction,
)
from nla_megatron.workflows.labelling.label_run import label
from nla_megatron.workflows.labelling.local_labeller import LocalLabeller

KEY_VARIABLE, CONCURRENCY, MAX_RETRIES = "OPENAI_API_KEY", 32, 8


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

    add = parser.add_argument_group("an OpenAI-compatible endpoint").add_argument
    add("--api-base", metavar="URL", help="without this, no text leaves the machine")
    add("--api-key-variable", metavar="NAME", help=f"holds the key ({KEY_VARIABLE})")
    add("--concurrency", type=int, metavar="N", help=f"calls in flight ({CONCURRENCY})")
    add("--max-retries", type=int, metavar="N", help=f"of one call ({MAX_RETRIES})")
    add("--extra-body", type=_object, metavar="JSON", help="more fields for each request")
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    for name, least in {
        "limit": 1,
        "max_new_tokens": 1,
        "concurrency": 1,
        "max_retries": 0,
    }.items():
        if (value := getattr(args, name)) is not None and value < least:
            raise InputError(f"{_flag(name)} is {value}, and must be at least {least}.")
    file = args.instruction_file
    instruction = Instruction(read_instruction(file) if file else args.instruction, args.stop)
    decoding = Decoding(
        temperature=args.temperature, max_new_tokens=args.max_new_tokens, seed=args.seed
    )
    answers = args.answers or Path(f"{args.output.resolve()}.answers.sqlite")
    split = Split(shares=args.shares, seed=args.seed, limit=args.limit)
    label_with = partial(label, args.data, args.output, answers, split, instruction)

    if args.api_base is not None:
        label_with(EndpointLabeller(args.labeller, _endpoint(args), decoding, args.extra_body))
        return
    labeller = _local_labeller(args, instruction, decoding)
    if is_first_rank():
        label_with(labeller)
        labeller.dismiss()
    else:
        labeller.assist()


def _endpoint(args: Namespace) -> Endpoint:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("--api-base needs one process. Drop torchrun, and raise --concurrency.")
    if args.answer_start:
        raise InputError("an endpoint's answer cannot be begun for it. Drop --answer-start.")
    _check_address(args.api_base)
    variable = args.api_key_variable or KEY_VARIABLE
    key = os.environ.get(variable, "").strip()
    if args.api_key_variable and not key:  # the name is not shown, in case it is the key itself
        raise InputError("--api-key-variable must name a variable that is set in the environment.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} has a line break, or another character that no key has.")
    return Endpoint(
        url=args.api_base,
        key=key,
        key_variable=variable,
        concurrency=args.concurrency or CONCURRENCY,
        max_retries=MAX_RETRIES if args.max_retries is None else args.max_retries,
    )


def _check_address(address: str) -> None:
    """No message shows it, since it may hold a secret."""
    try:
        url = urlsplit(address)
        is_sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_sound = False
    if not (is_sound and address.isprintable()):
        raise InputError("--api-base must be a whole address, such as http://127.0.0.1:5000/v1.")
    if url.username or url.password or url.query:
        raise InputError(f"--api-base takes no password or query. Put the key in {KEY_VARIABLE}.")


def _local_labeller(args: Namespace, instruction: Instruction, decoding: Decoding) -> LocalLabeller:
    for name in ("api_key_variable", "concurrency", "max_retries", "extra_body"):
        if getattr(args, name) is not None:
            raise InputError(f"{_flag(name)} is for an endpoint. Drop it, or add --api-base URL.")
    try:
        source = open_model(args.labeller)
    except InputError as error:
        raise InputError(f"{error} For a hosted model, add its --api-base URL.") from None
    tags, start = instruction.wants_tags, args.answer_start or ""
    return LocalLabeller(source, layout_from(args), decoding, tags=tags, answer_start=start)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _shares(text: str) -> list[float]:
    try:
        shares = [float(share) for share in text.split(",")]
    except ValueError:
        shares = []
    if len(shares) != 3 or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise ArgumentTypeError(f"must be three numbers, as 25,25,50, not {text!r}")
    return shares


def _object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ArgumentTypeError('must be a JSON object, as {"reasoning_effort": "low"}')
    return fields
