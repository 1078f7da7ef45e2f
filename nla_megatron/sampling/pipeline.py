"""The host's side of the Triton sampler: sizes, scratch memory, randomness and the launches.

A row is cut into groups of `GROUP` consecutive tokens. The kernels run in the order `scan`,
`top_k`, `settle`, each from the file of its name. On a small batch the host takes longer over a
call than the GPU does, so what it can is worked out once for each kind of call.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from nla_megatron.sampling import record, twin
from nla_megatron.sampling.batch import SPARE_BITS, Batch
from nla_megatron.sampling.launch import Launcher, describe
from nla_megatron.sampling.scan import scan_kernel
from nla_megatron.sampling.settle import settle_kernel
from nla_megatron.sampling.tokens import readable_length
from nla_megatron.sampling.top_k import top_k_kernel

MAX_VOCAB_SIZE = 2**21
"""Beyond this neither a group nor the list of groups fits in a program's registers."""


class Tiling(NamedTuple):
    """How a kernel reads: `chunk` groups at a time, in lines of `line` tokens, on `warps`."""

    chunk: int
    line: int
    warps: int
    registers: int | None = None


class Tuning(NamedTuple):
    """Sizes set the order of sums, so none may depend on the batch, or seeded tokens would."""

    group: int
    rungs: int
    candidates: int
    scan: Tiling
    top_k: Tiling
    settle: Tiling
    crowd: int = 2


def tune(vocab_size: int, dtype: torch.dtype) -> Tuning:
    group = max(256, triton.next_power_of_2(vocab_size) // 2048)
    vector = 16 // dtype.itemsize  # the tokens in one thread's load
    return Tuning(
        group,
        rungs=3,
        candidates=16,
        scan=Tiling(4096 // group, 16 * vector, 8, registers=32),
        top_k=Tiling(16384 // group, 8 * vector, 8),
        settle=Tiling(8192 // group, 8 * vector, 8, registers=128),
    )


def draw(batch: Batch, generator: torch.Generator | None, out: Tensor | None = None) -> Tensor:
    """Return the tokens, in `out` if given, which must be contiguous.

    The scores' device must be current.
    """
    scores = batch.scores
    stride, step = scores.stride()
    if step != 1:
        scores = scores.clone(memory_format=torch.contiguous_format)
        stride = scores.shape[1]
    settings = (batch.top_p,) if batch.from_probs else batch.settings
    pipeline = pipeline_for(
        scores.device, scores.dtype, batch.from_probs, batch.vocab_size, scores.shape[1], stride,
        scores.data_ptr() % 16, *[getattr(value, "dtype", None) for value in settings],
    )  # fmt: skip
    return pipeline.run(scores, batch, generator, out)


class Pipeline:
    """The kernels, set up for one kind of call.

    Its arguments tell apart all calls that Triton would compile differently. It needs only some of
    them itself, and `compiled_for` is the rest.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        probs: bool,
        vocab_size: int,
        width: int,
        stride: int,
        *compiled_for: object,
    ) -> None:
        group, rungs, candidates, scan, top_k, settle, crowd = tune(vocab_size, dtype)
        rungs = rungs if probs else 0  # a scan of logits spends its spare time on exponentials
        groups = triton.cdiv(vocab_size, group * record.GROUP_STEP) * record.GROUP_STEP
        self._place, self._device = device, describe(device)
        self._layout = (stride, readable_length(vocab_size, width), vocab_size)
        self._bytes = record.size(groups, rungs)
        self._scan_programs = triton.cdiv(groups, scan.chunk)
        self._largest_team = triton.cdiv(groups, settle.chunk)
        self._seats = crowd * self._device.multiprocessors  # the programs of `settle` that fit

        def launcher(kernel: object, tiling: Tiling, *first: object) -> Launcher:
            overlap = self._device.overlap
            # Fused multiply-adds could round one sum differently in two threads that branch on it.
            options: dict[str, object] = {"num_warps": tiling.warps, "enable_fp_fusion": False}
            if torch.version.hip is None:
                options |= {"launch_pdl": overlap, "maxnreg": tiling.registers}
            constants = (*first, group, groups, tiling.line, tiling.chunk, overlap)
            return Launcher(kernel, constants, options)

        self.scan = launcher(scan_kernel, scan, probs, rungs)
        self.top_k = launcher(top_k_kernel, top_k, SPARE_BITS[dtype])
        self.settle, self.settle_with_entropy = (
            launcher(settle_kernel, settle, probs, rungs, vocab_size % 16 > 0, candidates)
            for _ in range(2)
        )

    def run(
        self, scores: Tensor, batch: Batch, generator: torch.Generator | None, out: Tensor | None
    ) -> Tensor:
        _, _, size, _, temperature, top_k, top_p, rows, requests, seeds, positions = batch
        _, _, default_generator, capturing, current_stream, allocate, free = self._device
        last_row = 0 if rows is None else len(scores) - 1
        last_request = 0 if requests is None else batch.request_count - 1
        # A graph would freeze the generator's state, so there torch draws the number from it.
        entropy = twin.entropy(generator, self._place) if capturing() else None
        stream = current_stream()
        scratch = allocate(size * self._bytes, stream)
        try:
            lookups = (rows, last_row, requests, last_request, temperature)
            args = (scores, *self._layout, scratch, *lookups)
            self.scan.launch(size * self._scan_programs, 1, stream, args)
            if type(top_k) is not int or top_k > 1:
                self.top_k.launch(size, 1, stream, (*args, top_k))

            # The GPU is at work by now.
            if out is None:
                out = scores.new_empty(size, dtype=torch.int64)
            if entropy is None:
                settle, generator = self.settle, generator or default_generator
                seed, offset = generator.initial_seed(), generator.get_offset()
                generator.set_offset(offset + 4)
            else:
                settle, seed, offset = self.settle_with_entropy, 0, 0
            team = min(self._largest_team, self._seats // size or 1)
            own = (top_k, top_p, seeds, positions, entropy, seed, offset, out)
            settle.launch(size, team, stream, args + own)
        finally:
            free(scratch)
        return out


pipeline_for = lru_cache(maxsize=256)(Pipeline)
