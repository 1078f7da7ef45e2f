"""How a model is spread over the ranks."""

import math
import os
from dataclasses import dataclass
from typing import TypedDict

import torch
import torch.distributed as dist

from nla_megatron.errors import InputError

PRECISIONS = (torch.bfloat16, torch.float16, torch.float32)
LAYER_SPECS = ("transformer_engine", "local")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Megatron's own names for parallelism. The ranks that are left over are data-parallel."""

    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    expert_model_parallel_size: int = 1
    sequence_parallel: bool = False
    transformer_impl: str | None = None
    """None means Transformer Engine if it is installed."""
    dtype: torch.dtype | None = None
    """None means bf16 on a GPU and fp32 on CPU."""

    def __post_init__(self) -> None:
        for name, choices in (("dtype", PRECISIONS), ("transformer_impl", LAYER_SPECS)):
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(
                    f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}."
                )

    @property
    def params_dtype(self) -> torch.dtype:
        return self.dtype or (torch.bfloat16 if torch.cuda.is_available() else torch.float32)


class LayoutOptions(TypedDict, total=False):
    """A `Layout`, as the keyword arguments of a role."""

    tensor_model_parallel_size: int
    pipeline_model_parallel_size: int
    expert_model_parallel_size: int
    sequence_parallel: bool
    transformer_impl: str | None
    dtype: torch.dtype | None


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
