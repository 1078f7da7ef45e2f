"""Evaluating twice, with true and with shuffled vectors, so that a dead injection shows."""

from collections.abc import Callable
from typing import Any

from nla_megatron.compat.training import Call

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
    for true, shuffled in zip(reports, run("nla_shuffled"), strict=True):
        loss = next(iter(true))
        # A report is a mean, or a sum and the count to divide it by.
        gap = shuffled[loss].flatten().clone()
        gap[0] -= true[loss].flatten()[0]
        true |= {f"shuffled {name}": value for name, value in shuffled.items()} | {GAP: gap}
    return reports
