"""The owner of the process groups: nothing else opens or closes them."""

import atexit
import functools
import gc
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from nla_megatron.compat.devices import device, order_gpu_work, prepare_machine
from nla_megatron.compat.parallel_groups import (
    Groups,
    close_gloo_groups,
    restore_groups,
    take_groups,
)
from nla_megatron.compat.version import require_megatron
from nla_megatron.errors import InputError
from nla_megatron.runtime.failure import watch_other_nodes
from nla_megatron.runtime.layout import check_world_size


class Sizes(Protocol):
    """A `Layout`, or the config of a model that was built under one."""

    @property
    def tensor_model_parallel_size(self) -> int: ...
    @property
    def pipeline_model_parallel_size(self) -> int: ...
    @property
    def expert_model_parallel_size(self) -> int: ...


# Not SLURM_NTASKS, which a batch script also has when it runs a command once.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

_set_aside: dict[tuple[int, int, int], Groups] = {}
_opened_here = False
_timeout: timedelta | None = None


def set_timeout(minutes: float) -> None:
    """Limit how long a rank waits for the others, in all groups that are yet to be opened."""
    global _timeout
    _timeout = timedelta(minutes=minutes)


def refuse_unjoined_tasks() -> None:
    """srun and mpirun start copies of a command that would each be rank 0 of 1, on one output."""
    tasks = max(int(os.environ.get(name, 1)) for name in _TASK_COUNTS)
    if tasks > 1 and "RANK" not in os.environ:
        raise InputError(
            f"{tasks} tasks were started without torchrun, so each would do all the work alone. "
            "Start one torchrun on each node: srun --ntasks-per-node 1 torchrun --nnodes NODES "
            "--nproc-per-node GPUS --rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29500 -m "
            "nla_megatron ... For tasks that are meant to be separate, run each under: torchrun "
            "--standalone -m nla_megatron ..."
        )


def join_ranks() -> None:
    """Join the ranks that torchrun started, or make a group of one. Safe to call again."""
    global _opened_here
    watch_other_nodes()
    prepare_machine()
    if dist.is_initialized():
        return
    _set_aside.clear()  # whatever is left belongs to a group that the program has closed
    take_groups()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        dist.init_process_group(backend, timeout=_timeout)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    _opened_here = True
    if dist.get_world_size() == 1:
        leave_at_exit()


def use_layout(layout: Sizes) -> None:
    """Make Megatron's groups those of `layout`. All ranks call this before they run a model.

    The groups of other layouts stay open, so models of several can live side by side.
    """
    sizes = (
        layout.tensor_model_parallel_size,
        layout.pipeline_model_parallel_size,
        layout.expert_model_parallel_size,
    )
    check_world_size(*sizes)
    if layout.tensor_model_parallel_size > 1:
        order_gpu_work()
    join_ranks()
    if (current := _current_sizes()) == sizes:
        return
    if current:
        _set_aside[current] = take_groups()
    if sizes in _set_aside:
        restore_groups(_set_aside.pop(sizes))
    else:
        _open_groups(*sizes)


def by_first_rank[Result](work: Callable[[], Result]) -> Result:
    """Run `work` on rank 0, and give all ranks its result, however long they must wait for it.

    A collective would time out, and so would torchrun, 300 s after one node's ranks had left.
    """
    if dist.get_world_size() == 1:
        return work()
    patient: Any = dist.new_group(backend="gloo", timeout=timedelta(days=365))
    result: list[Any] = [work() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result, 0, patient)
    dist.barrier(patient)
    dist.destroy_process_group(patient)
    return result[0]


def forget_layouts() -> None:
    """Close every layout's groups and drop Megatron's state, so that `pretrain()` can run again."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.training.training import destroy_global_state

    destroy_global_state()
    while _set_aside:
        restore_groups(_set_aside.popitem()[1])
        parallel_state.destroy_model_parallel()
    close_gloo_groups()
    tensor_parallel.random.initialize_rng_tracker(force_reset=True)
    gc.collect()


def leave_at_exit(*, whoever_opened: bool = False) -> None:
    """Close the groups when Python ends. Call this once work has ended well on every rank.

    After a failure, closing would wait for ever on the ranks that are still working.
    """
    if _opened_here or whoever_opened:
        _register_leaving()


@functools.cache
def _register_leaving() -> None:
    def leave() -> None:
        if dist.is_initialized() and (dist.get_world_size() == 1 or not hasattr(sys, "last_exc")):
            dist.destroy_process_group()

    atexit.register(leave)


def _current_sizes() -> tuple[int, int, int] | None:
    from megatron.core import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        return None
    return (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_expert_model_parallel_world_size(),
    )


def _open_groups(tensor: int, pipeline: int, expert: int) -> None:
    require_megatron("this command")
    from megatron.core import parallel_state, tensor_parallel

    limit = {"distributed_timeout_minutes": _timeout / timedelta(minutes=1)} if _timeout else {}
    parallel_state.initialize_model_parallel(
        tensor, pipeline, expert_model_parallel_size=expert, **limit
    )
    on_gpu = torch.cuda.is_available()
    with torch.random.fork_rng([device()] if on_gpu else []):  # the program's own draws go on
        tensor_parallel.model_parallel_cuda_manual_seed(
            1234, use_cudagraphable_rng=on_gpu, force_reset_rng=True
        )
