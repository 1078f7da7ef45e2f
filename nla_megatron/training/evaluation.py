"""Evaluating twice, with true and with shuffled vectors, so that a dead injection shows."""

import re
from argparse import Namespace
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nla_megatron.compat.pretrain_seams import Call
from nla_megatron.errors import InputError
from nla_megatron.models.megatron_args import set_defaults

GAP = "shuffled gap"


def with_shuffled_control(schedule: Callable[..., Any], call: Call) -> Any:
    """Run one evaluation step, and add the control's figures to those that Megatron logs."""
    iterators = call["data_iterator"]
    interleaved = isinstance(iterators, list)
    batches = [
        [next(iterator) for _ in range(call["num_microbatches"])]
        for iterator in (iterators if interleaved else [iterators])
    ]

    def run(vectors: str) -> Any:
        replays = [iter([b | {"nla_vectors": b[vectors]} for b in chunk]) for chunk in batches]
        return schedule(**call | {"data_iterator": replays if interleaved else replays[0]})

    reports = run("nla_vectors")
    if "nla_shuffled" not in batches[0][0]:  # a training step, with every layer frozen
        return reports
    for true, shuffled in zip(reports, run("nla_shuffled"), strict=True):
        loss = next(iter(true))
        # A report is a mean, or a sum and the count to divide it by.
        gap = shuffled[loss].flatten().clone()
        gap[0] -= true[loss].flatten()[0]
        true |= {f"shuffled {name}": value for name, value in shuffled.items()} | {GAP: gap}
    return reports


def without_false_perplexities(line: str) -> str:
    """Megatron gives every figure a "PPL". Of ours, only the language model's loss has one."""
    return re.sub(rf"(?<=\| )((shuffled )?(mse|fve)|{GAP}) PPL: \S+ \| ", "", line)


def let_figures_reach_wandb(args: Namespace) -> None:
    """Megatron sends a figure to W&B only while it writes that figure to TensorBoard."""
    if not args.wandb_project:
        return
    if missing := [name for name in ("wandb", "tensorboard") if not find_spec(name)]:
        raise InputError(f"--wandb-project needs more packages: pip install {' '.join(missing)}")
    if not (folder := args.wandb_save_dir or args.save):
        raise InputError("--wandb-project needs a folder. Pass --wandb-save-dir or --save.")
    set_defaults(args, tensorboard_dir=str(Path(folder, "tensorboard")))
