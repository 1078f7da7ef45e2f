"""Launching kernels with little delay, on the host and on the device."""

from collections.abc import Hashable
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Launcher:
    """Launches one kernel with fixed constants, without Triton's look at every argument.

    That look takes longer than the kernels do on a small batch. In its place the caller gives a
    `variant`, which must differ whenever Triton would compile the arguments differently.
    """

    def __init__(
        self, kernel: Any, constants: tuple[object, ...], warps: int, overlap: bool
    ) -> None:
        self._kernel = kernel
        self._constants = (*constants, overlap)
        # Fused multiply-adds could round one sum differently in two threads that branch on it.
        self._options = {"num_warps": warps, "enable_fp_fusion": False}
        if overlap:
            self._options["launch_pdl"] = True
        self._compiled: dict[Hashable, Any] = {}

    def __call__(
        self, grid: tuple[int, int, int], stream: int, variant: Hashable, *args: object
    ) -> None:
        compiled = self._compiled.get(variant)
        if compiled is None:
            # The interpreter returns None, and so always comes this way.
            launch = self._kernel[grid]
            self._compiled[variant] = launch(*args, *self._constants, **self._options)
        else:
            compiled.run(
                *grid, stream, compiled.function, compiled.packed_metadata,
                None, None, None,  # no profiler hooks, nor a description for them
                *args, *self._constants,
            )  # fmt: skip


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
