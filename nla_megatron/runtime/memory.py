"""Handing back the memory of a model that is gone, and what to say when there is too little."""

import contextlib
import ctypes
import gc
from collections.abc import Container, Iterator

import torch

from nla_megatron.errors import InputError

REMEDIES = {
    "micro_batch_size": "lower --micro-batch-size",
    "recompute_granularity": "pass --recompute-granularity full",
    "inference_dynamic_batching_buffer_size_gb": (
        "lower --inference-dynamic-batching-buffer-size-gb"
    ),
    "max_context": "lower --max-context",
    "nla_fp8": "halve the pair's weights, with --nla-fp8",
    "nla_lora_rank": "train adapters, with --nla-lora-rank",
    "tensor_model_parallel_size": "split the model over GPUs, with --tensor-model-parallel-size",
}
"""By the name of the flag that each needs, the cheapest first."""


def release_memory() -> None:
    gc.collect()  # a model's hooks make cycles
    torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)  # glibc would keep freed tensors of up to 32 MiB


def free_gpu_memory() -> int:
    """Return the bytes that this process could still get, within any share that it was set."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    allowed = int(total * torch.cuda.get_per_process_memory_fraction())
    return min(free, allowed - torch.cuda.memory_reserved())


@contextlib.contextmanager
def explaining_shortage(flags: Container[str] = REMEDIES) -> Iterator[None]:
    """Turn running out of GPU memory into a message with the remedies among a command's `flags`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        # Its first three sentences say what was asked for and what was free.
        asked = ". ".join(str(error).split(". ")[:3]).removesuffix(".")
        remedies = "; or ".join(remedy for flag, remedy in REMEDIES.items() if flag in flags)
        raise InputError(f"{asked}." + f" To need less: {remedies}." * bool(remedies)) from None
