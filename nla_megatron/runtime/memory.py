"""Handing the memory of a model that is gone back to the GPU and the system."""

import ctypes
import gc

import torch


def release_memory() -> None:
    gc.collect()  # a model's hooks make cycles
    torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)  # glibc would keep freed tensors of up to 32 MiB
