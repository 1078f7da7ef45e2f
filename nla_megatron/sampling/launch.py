"""Launching kernels with little delay, on the host and on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Launch = Callable[[int, int, int, tuple[object, ...]], object]
"""Takes a grid's two sizes, a stream, and the kernel's arguments up to its constants."""


class Device(NamedTuple):
    """What launches need from a GPU by torch's quickest means, or stand-ins for the interpreter."""

    multiprocessors: int
    overlap: bool  # whether a kernel can start up while the one before it runs
    default_generator: torch.Generator
    capturing: Callable[[], bool]
    stream: Callable[[], int]
    allocate: Callable[[int, int], int]  # from bytes and a stream to an address
    free: Callable[[int], object]


def describe(device: torch.device) -> Device:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return Device(
            properties.multi_processor_count,
            properties.major >= 9 and torch.version.hip is None,
            torch.cuda.default_generators[device.index],
            torch._C._cuda_isCurrentStreamCapturing,
            partial(torch._C._cuda_getCurrentRawStream, device.index),
            # The caching allocator, without the cost of a tensor.
            torch._C._cuda_cudaCachingAllocator_raw_alloc,
            torch._C._cuda_cudaCachingAllocator_raw_delete,
        )
    blocks: dict[int, torch.Tensor] = {}

    def allocate(size: int, stream: int) -> int:
        block = torch.empty(size, dtype=torch.uint8)
        blocks[block.data_ptr()] = block
        return block.data_ptr()

    # A CPU generator's state cannot be passed on, so the interpreter runs what a graph would.
    return Device(2, False, torch.default_generator, lambda: True, lambda: 0, allocate, blocks.pop)


class Launcher:
    """Launches one kernel with fixed constants, without Triton's look at every argument.

    That look takes longer than the kernels do on a small batch. So a launcher serves only
    arguments that Triton would compile as it did the first ones.
    """

    def __init__(
        self, kernel: Any, constants: tuple[object, ...], options: dict[str, object]
    ) -> None:
        self._kernel, self._constants, self._options = kernel, constants, options
        self.launch: Launch = self._compile_and_launch

    def _compile_and_launch(self, x: int, y: int, stream: int, args: tuple[object, ...]) -> None:
        compiled = self._kernel[x, y](*args, *self._constants, **self._options)
        if compiled is not None:  # the interpreter compiles nothing
            self.launch = _bind(compiled, self._constants)


def _bind(compiled: Any, constants: tuple[object, ...]) -> Launch:
    run, hooks = compiled.run, (None, None, None)  # no profiler hooks, nor a description for them
    head: tuple[object, ...] = (compiled.function, compiled.packed_metadata, *hooks)
    if triton.__version__.startswith("3.6.") and torch.version.hip is None:
        run, head = _unwrap(run, head)
    return lambda x, y, stream, args: run(x, y, 1, stream, *head, *args, *constants)


def _unwrap(run: Any, head: tuple[object, ...]) -> tuple[Any, tuple[object, ...]]:
    """Skip Triton 3.6's Python wrapper, whose only work is to allocate for kernels that ask."""
    if run.global_scratch_size or run.profile_scratch_size:
        return run, head
    function, *rest = head
    return run.launch, (function, run.launch_cooperative_grid, run.launch_pdl, None, None, *rest)


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Wait for the previous kernel's results, and let the next one start up and wait likewise."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def issue_loads() -> None:
    """Have the loads above in flight together. The assembler would move each to its first use."""
    tl.debug_barrier()
