"""How a command spreads a model over its ranks, and starting those ranks."""

import gc
import math
import os
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.distributed as dist

from nla_megatron.compat.devices import order_gpu_work, prepare_machine
from nla_megatron.compat.version import require_megatron
from nla_megatron.errors import InputError
from nla_megatron.runtime.failure import watch_other_nodes


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Megatron's own names for parallelism. The ranks that are left over are data-parallel."""

    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    expert_model_parallel_size: int = 1
    sequence_parallel: bool = False
    transformer_impl: str | None = None
    dtype: torch.dtype | None = None
    """None means bf16 on a GPU and fp32 on CPU."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        group = parser.add_argument_group("parallelism (under torchrun) and precision")
        for kind in ("tensor", "pipeline", "expert"):
            group.add_argument(f"--{kind}-model-parallel-size", type=int, default=1, metavar="N")
        group.add_argument("--sequence-parallel", action="store_true")
        group.add_argument(
            "--transformer-impl",
            choices=["transformer_engine", "local"],
            help="default: Transformer Engine if it is installed",
        )
        precision = group.add_mutually_exclusive_group()
        for flag, dtype, note in [
            ("--bf16", torch.bfloat16, "the default on a GPU"),
            ("--fp16", torch.float16, None),
            ("--nla-fp32", torch.float32, "the default on CPU"),
        ]:
            precision.add_argument(flag, dest="dtype", action="store_const", const=dtype, help=note)

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})

    @property
    def params_dtype(self) -> torch.dtype:
        return self.dtype or (torch.bfloat16 if torch.cuda.is_available() else torch.float32)


def start_process_group() -> None:
    """Join the ranks that torchrun started, or make a group of one. Safe to call again."""
    watch_other_nodes()
    prepare_machine()
    if not dist.is_initialized():
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        if "RANK" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def start_ranks(layout: Layout) -> None:
    """Set up Megatron's groups for `layout`. Models of an earlier, other layout become unusable."""
    sizes = (
        layout.tensor_model_parallel_size,
        layout.pipeline_model_parallel_size,
        layout.expert_model_parallel_size,
    )
    check_world_size(*sizes)
    if layout.tensor_model_parallel_size > 1:
        order_gpu_work()
    start_process_group()
    require_megatron("this command")
    from megatron.core import parallel_state, tensor_parallel

    if parallel_state.model_parallel_is_initialized():
        if sizes == (
            parallel_state.get_tensor_model_parallel_world_size(),
            parallel_state.get_pipeline_model_parallel_world_size(),
            parallel_state.get_expert_model_parallel_world_size(),
        ):
            return
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(*sizes[:2], expert_model_parallel_size=sizes[2])
    tensor_parallel.model_parallel_cuda_manual_seed(1234)


def forget_layout() -> None:
    """Drop Megatron's groups and global state, so that this process can run another layout."""
    from megatron.training.training import destroy_global_state

    destroy_global_state()
    # Megatron leaves its groups open, and every gloo group keeps a thread polling.
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD and dist.get_backend(group) == "gloo":
            dist.destroy_process_group(group)
    gc.collect()


def check_world_size(*parallel_sizes: int) -> None:
    needed = math.prod(parallel_sizes)
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", 1))
    if min(parallel_sizes) < 1:
        raise InputError("every parallel size must be at least 1.")
    if ranks % needed:
        raise InputError(
            f"these parallelism flags need a multiple of {needed} ranks, but {ranks} started. "
            f"Run: torchrun --nproc-per-node {needed} -m nla_megatron ..."
        )
