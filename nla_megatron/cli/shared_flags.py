"""The flags that `scan` shares with `extract` and with `explain`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from nla_megatron.extraction.extract import Corpus
from nla_megatron.generation.requests import Decoding


def add_corpus_arguments(parser: ArgumentParser) -> Any:
    """Return the group, to which a command adds its `--id-column`."""
    add = (group := parser.add_argument_group("documents")).add_argument
    add(
        "--document",
        choices=["line", "paragraph", "file"],
        default="line",
        help="what one document is in plain text (line)",
    )
    add(
        "--text-column",
        default="text",
        metavar="NAME",
        help="the column of texts or chats (text, or else messages or conversations)",
    )
    add("--dataset-config", metavar="NAME", help="of a dataset that has several")
    add("--split", metavar="NAME", help="of a dataset (train)")
    return group


def corpus_from(
    args: Namespace, paths: list[str], *, label_column: str | None = None, keep: Sequence[str] = ()
) -> Corpus:
    return Corpus(
        paths=paths,
        text_column=args.text_column,
        label_column=label_column,
        id_column=args.id_column,
        unit=args.document,
        config=args.dataset_config,
        split=args.split,
        keep=keep,
    )


def add_sampling_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--samples", type=int, default=1, metavar="N", help="explanations of each vector (1)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (1)")
    add("--top-p", type=float, default=1.0, metavar="P", help="(1)")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="(256)")
    add("--seed", type=int, default=0, help="(0)")


def decoding_from(args: Namespace) -> Decoding:
    return Decoding(
        temperature=args.temperature,
        top_p=args.top_p,
        max_new_tokens=args.max_new_tokens,
        seed=args.seed,
    )
