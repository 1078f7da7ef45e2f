"""Dealing work out over the data-parallel copies of a model."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched, islice
from typing import Any

import torch.distributed as dist


def copies() -> dist.ProcessGroup:
    """Return this rank and its like in each other copy, under the layout that is in use."""
    from megatron.core import parallel_state

    # Ranks that share experts must run together, so they count as one copy.
    return parallel_state.get_expert_data_parallel_group()


def leads_its_copy() -> bool:
    """True on one rank of each copy of the model."""
    from megatron.core import parallel_state

    return parallel_state.get_expert_tensor_model_pipeline_parallel_group().rank() == 0


def own_share[Job](jobs: Iterable[Job]) -> Iterator[Job]:
    """Return the jobs that `share_out` gives to this copy, so that it can prepare them."""
    return islice(jobs, copies().rank(), None, copies().size())


def share_out[Job, Result](work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """`map`, with each job run by one copy of the model. Every rank gets every result.

    The copies meet after each job, so none waits long enough for a collective to time out.
    """
    group = copies()
    if group.size() == 1:
        yield from map(work, jobs)
        return
    for turn in batched(jobs, group.size()):
        results: list[Any] = [None] * group.size()
        mine = work(turn[group.rank()]) if group.rank() < len(turn) else None
        dist.all_gather_object(results, mine, group=group)
        yield from results[: len(turn)]
