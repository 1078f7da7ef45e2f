"""The `nla-megatron` command, which is also `python -m nla_megatron`.

A command is a module here with `add_arguments(parser)` and `run(args)`. One that takes all of
Megatron's flags has `main(argv)` instead.
"""

import argparse
import atexit
import contextlib
import gc
import sys
import time
from importlib import import_module

from nla_megatron import __version__
from nla_megatron.compat.collector import importing
from nla_megatron.console import speak_as_a_command

BEGAN = time.monotonic()
"""Before torch is imported, which is part of the time that `make` is given."""

COMMANDS = {
    "demo": "train a small verbalizer and read its explanations, with nothing to supply",
    "make": "make a pair for a model and judge it, in the time that you give",
    "extract": "write a model's activations on your text to a Parquet file",
    "label": "have a language model describe those activations' texts, for training",
    "check": "validate data files, and show what they hold",
    "train": "train a verbalizer or a reconstructor with Megatron's pretrain()",
    "rl": "improve a verbalizer and a reconstructor together, by reinforcement learning",
    "verify": "prove that injection is exact under your parallelism flags",
    "convert": "turn a Hugging Face model into a Megatron checkpoint, or back",
    "generate": "continue one prompt",
    "serve": "serve a model behind Megatron's OpenAI-compatible server",
    "explain": "describe vectors, or each token of a text",
    "score": "score explanations with a reconstructor",
    "evaluate": "say whether a verbalizer and a reconstructor are any good",
    "scan": "explain chosen tokens of many texts or chats",
    "search": "ask a scan how often something comes up, and in which group",
    "explore": "read a model's activations in the browser, token by token",
}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0].endswith(".py"):
        name, arguments = "script", argv
    else:
        name, arguments = _parser().parse_args(argv[:1]).command, argv[1:]
    speak_as_a_command()
    if name != "script":
        # Registered first, so it runs last. Python would walk all objects, again and again.
        atexit.register(gc.freeze)
    with importing():  # after --help, as these load torch
        from nla_megatron.runtime.failure import failing_together
        from nla_megatron.runtime.ranks import leave_at_exit, refuse_unjoined_tasks

    with failing_together():
        refuse_unjoined_tasks()
        run_command(name, arguments)
    if name != "script":  # which closes its own groups, or does not
        leave_at_exit(whoever_opened=True)


def run_command(name: str, arguments: list[str]) -> None:
    with importing():
        command = import_module(f"{__name__}.{name}")
        from nla_megatron.runtime.memory import explaining_shortage
    if hasattr(command, "main"):
        with explaining_shortage():
            command.main(arguments)
        return
    from nla_megatron.data.atomic import holding
    from nla_megatron.flag_files import FlagFileParser

    parser = FlagFileParser(
        prog=f"nla-megatron {name}",
        description=command.__doc__,
        allow_abbrev=False,
        fromfile_prefix_chars="@" if hasattr(command, "TAKES_FLAG_FILES") else None,
    )
    command.add_arguments(parser)
    args = parser.parse_args(arguments)
    if minutes := getattr(args, "distributed_timeout_minutes", None):
        from nla_megatron.runtime.ranks import set_timeout

        set_timeout(minutes)
    output = getattr(args, "output", None)
    with holding(output) if output else contextlib.nullcontext(), explaining_shortage(vars(args)):
        command.run(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nla-megatron",
        description="Exact activation injection for Megatron-LM.",
        epilog="To inject in your own script: torchrun ... -m nla_megatron SCRIPT.py --nla-inject",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
