"""Validate data files and their sidecars against a tokenizer, without loading a model."""

from argparse import ArgumentParser, Namespace

from nla_megatron.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        nargs="+",
        help="a file, shards or what extract wrote; DATA@[a:b] takes a slice",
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
    from nla_megatron.extraction.check import check_file, data_sets_in

    options = {"tokenizer": args.tokenizer, "sidecar": args.nla_sidecar}
    faults = []
    for path in (path for name in args.data for path in data_sets_in(name)):
        try:
            print(check_file(path, **options, max_length=args.seq_length), flush=True)
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError("\n".join(faults))
