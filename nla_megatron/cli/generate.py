"""Continue one prompt, and print the new text alone."""

import contextlib
import sys
from argparse import ArgumentParser, Namespace

import numpy as np
import torch

from nla_megatron.console import is_first_rank
from nla_megatron.formats.activations import open_activations
from nla_megatron.formats.prompts import INJECT, encode_prompt, encode_texts, marker_text
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.settings import INJECTION_FLAGS, add_sidecar_arguments, sidecar_from_flags
from nla_megatron.runtime.source import open_model
from nla_megatron.serving.contract import check_sampling, match_sites
from nla_megatron.serving.engine import EngineOptions
from nla_megatron.serving.offline import load_generator
from nla_megatron.serving.settings import serving_sidecar
from nla_megatron.serving.vectors import check_rows


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name or folder, or a Megatron checkpoint")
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
    Layout.add_arguments(parser)


def run(args: Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # Megatron prints as it loads
        text = _generate(args)
    if is_first_rank():
        print(text)


def _generate(args: Namespace) -> str:
    check_sampling(args.temperature, args.top_k, args.top_p, args.max_new_tokens)
    source = open_model(args.model)
    tokenizer, width = source.tokenizer, source.architecture.width
    flags = sidecar_from_flags(args, width)
    sidecar, text = flags.over(source.sidecar), args.prompt
    vectors = _read_vectors(args.vectors, width) if args.vectors else torch.empty(0, width)
    placeholders = text.count(INJECT)
    if injects := bool(len(vectors) or placeholders):
        sidecar = serving_sidecar(flags, source.sidecar, tokenizer, width=width)
        text = text.replace(INJECT, marker_text(tokenizer, sidecar))
    ids = (
        encode_prompt(tokenizer, text, sidecar) if args.chat else encode_texts(tokenizer, [text])[0]
    )
    match_sites(ids, sidecar, len(vectors), placeholders=placeholders, tokenizer=tokenizer)

    length = len(ids) + max(args.max_new_tokens, 1)
    positions = source.architecture.flags.get("max_position_embeddings", length)
    options = EngineOptions(max_length=min(length, positions), max_requests=1)
    generator = load_generator(
        source, Layout.from_args(args), sidecar if injects else None, options
    )
    [answer] = generator.generate(
        [ids],
        [vectors] if injects else None,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        max_new_tokens=args.max_new_tokens,
        seed=args.seed,
    )
    return tokenizer.decode(answer, skip_special_tokens=True)


def _read_vectors(path: str, width: int) -> torch.Tensor:
    file = open_activations(path)
    rows = np.concatenate([file.vectors(row, width=width) for row in range(len(file))])
    return torch.from_numpy(check_rows(rows, width))
