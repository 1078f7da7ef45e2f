"""A kill at any file operation of a run loses nothing, and leaves no stray checkpoint."""

import os
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader, load

from nla_megatron.data.checkpoint_folder import latest
from tests import launch
from tests.commands import read_json_lines, run_all
from tests.rl.test_rl import flags as rl_flags
from tests.rl.toy_pair import save_pair
from tests.training import killing
from tests.training.runs import train_each

TWO_SAVES = ["--train-iters", 2, "--lr", 1e-3, "--nla-save-minutes", 1e-9, "--nla-fp32"]
"""The first is temporary, and the second replaces it."""
AT_ONCE = min(5, os.cpu_count()) if torch.cuda.is_available() else 1
"""Processes. On a GPU each is slow to start, and each run in it captures its own graphs."""


def state_of(folder):
    """Return each file's name and whether it is empty. Logs and scratch files change nothing."""
    names = {
        str(p.relative_to(folder)): p.is_file() and p.stat().st_size for p in folder.rglob("*")
    }
    kept = (name for name in names if not re.search(r"\.partial|\.log$|\.lock$", name))
    return frozenset(
        (n, names[n] if n.endswith((".json", ".jsonl")) else names[n] > 0) for n in kept
    )


def outcome(run):
    """Return the checkpoints that the run has, its figures, and its latest weights."""
    weights = {}
    for tracker in run.rglob("latest_checkpointed_iteration.txt"):
        reader = FileSystemReader(latest(tracker.parent))
        saved = reader.read_metadata().state_dict_metadata
        tensors = {
            name: torch.empty(saved[name].size, dtype=saved[name].properties.dtype)
            for name in saved
            if name.endswith("weight") and not name.startswith("optimizer")
        }
        load(tensors, storage_reader=reader, no_dist=True)
        weights[str(tracker.relative_to(run))] = {
            n: t.numpy().tobytes() for n, t in tensors.items()
        }
    assert weights and all(weights.values())
    figures = {file.name: read_json_lines(file) for file in run.glob("*.jsonl")}
    return sorted(str(p.relative_to(run)) for p in run.rglob("iter_*")), figures, weights


@pytest.mark.parametrize("name", ["train", "rl"])
def test_the_repeated_command_ends_as_the_unbroken_run_does(name, tiny, tmp_path):
    pair = save_pair(tmp_path / "pair") if name == "rl" else None

    def command(run):
        if name == "train":
            return [*tiny.flags, "--micro-batch-size", 4, "--save", run, *TWO_SAVES]
        return rl_flags(pair, run, "--global-batch-size", 4, "--nla-eval-rows", 4, *TWO_SAVES)

    def watched(run, *mode, **options):
        return launch.python(killing.__file__, run, *mode, name, *command(run), **options)

    watched(unbroken := tmp_path / "run", "copies", copies := tmp_path / "copies")
    wanted, states = outcome(unbroken), {}
    for copy in sorted(copies.iterdir()):
        states.setdefault(state_of(copy), copy)
    assert len(states) > 20

    def kill(number, state):
        """A real kill leaves what the copy holds, and takes its place."""
        run, copy = tmp_path / f"{number:03d}", states[state]  # a name as long as "run"
        assert watched(run, "kill", int(copy.name), check=False).returncode in (-9, 137)
        assert state_of(run) == state
        shutil.rmtree(copy)
        run.rename(copy)

    def repeat(share):
        (folder := tmp_path / f"share {share}").mkdir()
        commands = {run.name: command(run) for run in list(states.values())[share::AT_ONCE]}
        if name == "train":
            assert not [run.error for run in train_each(1, folder, commands).values() if run.error]
        else:
            run_all(folder, 1, {number: ["rl", *words] for number, words in commands.items()})

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(kill, range(3), random.Random(0).sample(list(states), 3)))
        list(pool.map(repeat, range(AT_ONCE)))
    print(f"{len(list(copies.iterdir()))} operations, {len(states)} states")
    assert [run.name for run in states.values() if outcome(run) != wanted] == []
