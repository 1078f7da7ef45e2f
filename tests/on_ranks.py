"""Running a module of tests inside Megatron's ranks, which take too long to start for each test."""

import os
import re
from pathlib import Path

import pytest

from tests.launch import torchrun

SKIPPED_INSIDE = pytest.StashKey[list]()
"""How many tests the running test's ranks skipped, and why. conftest.py reports them."""


def pytest_on_ranks(ranks, module, folder, config):
    """Run `module` on every rank, with the same choice of markers as this run's."""
    options = ["-q", "-rs", "--tb=short", "--disable-warnings", "-pno:cacheprovider", "-pno:anyio"]
    options += ["-x"] * (ranks > 1)  # a rank that went on alone would wait for the others
    options += ["-m", config.option.markexpr]
    done = torchrun(ranks, "-m", "pytest", module, *options, env={"SHARED_FOLDER": str(folder)})
    assert done.stdout.count(" passed") == ranks, done.stdout
    for count, reason in set(re.findall(r"(?m)^SKIPPED \[(\d+)\] (.*)$", done.stdout)):
        config.stash.setdefault(SKIPPED_INSIDE, []).append((int(count), reason))


def shared_folder():
    return Path(os.environ["SHARED_FOLDER"])


RANKS = int(os.environ.get("WORLD_SIZE", 1))
one_rank_only = pytest.mark.skipif(RANKS > 1, reason="one rank shows it")
several_ranks_only = pytest.mark.skipif(RANKS == 1, reason="needs several ranks")
