"""Running many commands in one launch, since Megatron takes seconds to start."""

import argparse
import atexit
import contextlib
import json
import sys
import weakref
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nla_megatron import cli
from nla_megatron.console import is_first_rank
from tests import launch

TP_SP_PP = [
    "--tensor-model-parallel-size=2",
    "--sequence-parallel",
    "--pipeline-model-parallel-size=2",
]


def run_all(folder, ranks, commands, **options):
    """Run `commands`, a dict of argument lists, in fp32.

    Each leaves in `folder` NAME.stdout, with what all ranks printed, and NAME.models, with the
    most models that were alive at once.
    """
    plan = folder / "commands.json"
    plan.write_text(json.dumps(commands, default=str))
    if ranks == 1:
        return launch.python("-m", __name__, plan, **options)
    return launch.torchrun(ranks, "-m", __name__, plan, **options)


def run_here(name, *arguments):
    """Run a command that is expected to refuse its input before it starts Megatron."""
    command, parser = import_module(f"nla_megatron.cli.{name}"), argparse.ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args([*map(str, arguments), "--nla-fp32"]))


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def assert_close(record, wanted, **tolerance):
    """Compare two records: their floats within `tolerance`, and all else exactly."""
    loose = {n: pytest.approx(v, **tolerance) for n, v in wanted.items() if isinstance(v, float)}
    assert record == wanted | loose


def _most_models_at_once(arguments):
    models, counts = weakref.WeakSet(), [0]

    def note(parent, name, child):
        if name == "decoder":
            models.add(parent)
            counts.append(len(models))

    with torch.nn.modules.module.register_module_module_registration_hook(note):
        cli.main([*map(str, arguments), "--nla-fp32"])
    return max(counts)


if __name__ == "__main__":
    plan = Path(sys.argv[1])
    # Registered first, so that it runs last.
    atexit.register(lambda: print(f"open at exit: {dist.is_initialized()}", file=sys.stderr))
    for name, arguments in json.loads(plan.read_text()).items():
        with (plan.parent / f"{name}.stdout").open("a") as file, contextlib.redirect_stdout(file):
            most = _most_models_at_once(arguments)
        if is_first_rank():
            (plan.parent / f"{name}.models").write_text(str(most))
