"""Continue one prompt, and print the new text alone."""

import contextlib
import sys
from argparse import ArgumentParser, Namespace

from nla_megatron.console import is_first_rank
from nla_megatron.flags import (
    INJECTION_FLAGS,
    add_layout_arguments,
    add_pair_arguments,
    add_sidecar_arguments,
    layout_from,
    overrides_from,
)
from nla_megatron.generation.one_prompt import continue_prompt
from nla_megatron.generation.requests import Decoding
from nla_megatron.prompts.templates import INJECT
from nla_megatron.weights.model_source import open_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name or folder, a checkpoint or an adapter")
    parser.add_argument("--prompt", required=True, metavar="TEXT", help=f"{INJECT} marks a vector")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's turn")
    parser.add_argument(
        "--vectors", metavar="PATH", help=f"one vector for each {INJECT}; FILE@[a:b] picks rows"
    )
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="(256)")
    parser.add_argument("--temperature", type=float, default=1.0, help="0 is greedy (1)")
    parser.add_argument("--top-k", type=int, default=0, help="(0, which is off)")
    parser.add_argument("--top-p", type=float, default=1.0, help="(1, which is off)")
    parser.add_argument("--seed", type=int)
    add_sidecar_arguments(parser, INJECTION_FLAGS)
    add_pair_arguments(parser)
    add_layout_arguments(parser)


def run(args: Namespace) -> None:
    decoding = Decoding(
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        max_new_tokens=args.max_new_tokens,
        seed=args.seed,
    )
    with contextlib.redirect_stdout(sys.stderr):  # whatever Megatron prints
        text = continue_prompt(
            open_model(args.model, args.nla_adapter_base, fp8=args.nla_fp8),
            args.prompt,
            args.vectors,
            overrides_from(args),
            decoding,
            layout_from(args),
            chat=args.chat,
        )
    if is_first_rank():
        print(text)
