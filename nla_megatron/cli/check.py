"""Validate a data file and its sidecar against a tokenizer, without loading a model."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", help="a file or a folder of shards; DATA@[a:b] takes a slice"
    )
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="a Hugging Face name or folder, or a checkpoint (default: the sidecar's base model)",
    )
    parser.add_argument(
        "--nla-sidecar", metavar="PATH", help="settings that beat the data's own sidecar"
    )
    parser.add_argument(
        "--seq-length", type=int, metavar="N", help="also refuse rows of more than N tokens"
    )


def run(args: Namespace) -> None:
    from nla_megatron.workflows.checking import check_file

    print(
        check_file(
            args.data,
            tokenizer=args.tokenizer,
            sidecar=args.nla_sidecar,
            max_length=args.seq_length,
        )
    )
