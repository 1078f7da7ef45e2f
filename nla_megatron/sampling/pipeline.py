"""The host's side of the Triton sampler: sizes, scratch memory, randomness and the launches.

A row is cut into groups of `GROUP` consecutive tokens. The kernels run in the order `scan`,
`top_k`, `propose`, `measure`, `decide`, each from the file of its name.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from nla_megatron.sampling import record, twin
from nla_megatron.sampling.batch import SPARE_BITS, Batch
from nla_megatron.sampling.decide import decide_kernel
from nla_megatron.sampling.launch import Launcher
from nla_megatron.sampling.measure import measure_kernel
from nla_megatron.sampling.propose import propose_kernel
from nla_megatron.sampling.scan import scan_kernel
from nla_megatron.sampling.tokens import readable_length
from nla_megatron.sampling.top_k import top_k_kernel

MAX_VOCAB_SIZE = 2**21
"""Beyond this neither a group nor the list of groups fits in a program's registers."""

_CANDIDATES = record.CANDIDATES.value


class Tiling(NamedTuple):
    """How a kernel reads: `chunk` groups at a time, in lines of `line` tokens, on `warps`."""

    chunk: int
    line: int
    warps: int


class Tuning(NamedTuple):
    """Sizes set the order of sums, so none may depend on the batch, or seeded tokens would."""

    group: int
    scan: Tiling
    top_k: Tiling
    propose_warps: int
    measure: Tiling
    decide: Tiling


def tune(vocab_size: int, dtype: torch.dtype) -> Tuning:
    width = triton.next_power_of_2(vocab_size)
    group = max(256, width // 2048)
    vector = 16 // dtype.itemsize  # the tokens in one thread's load
    return Tuning(
        group,
        scan=Tiling(4096 // group, 16 * vector, 8),
        top_k=Tiling(16384 // group, 8 * vector, 8),
        propose_warps=max(1, width // 2**17),
        measure=Tiling(max(record.GROUP_STEP, 4096 // group), 8 * vector, 4),
        decide=Tiling(8192 // group, 8 * vector, 8),
    )


class Pipeline:
    """The kernels, set up for one device, dtype and vocabulary."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, vocab_size: int, probs: bool, tuning: Tuning
    ) -> None:
        group, scan, top_k, propose_warps, measure, decide = tuning
        assert measure.chunk >= record.GROUP_STEP
        groups = triton.cdiv(vocab_size, group * record.GROUP_STEP) * record.GROUP_STEP
        self._words = record.HEADER.value + record.ARRAYS.value * groups
        self._scan_programs = triton.cdiv(groups, scan.chunk) + 1
        self._most_jobs = triton.cdiv(groups, measure.chunk)
        self._workers, overlap = 2, False
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self._workers = 3 * properties.multi_processor_count  # as many as fit at once
            overlap = properties.major >= 9 and torch.version.hip is None

        def launcher(kernel: object, warps: int, *constants: object) -> Launcher:
            return Launcher(kernel, constants, warps, overlap)

        def reader(kernel: object, tiling: Tiling, *first: object) -> Launcher:
            return launcher(kernel, tiling.warps, *first, group, groups, tiling.line, tiling.chunk)

        self.scan = reader(scan_kernel, scan, probs)
        self.top_k = reader(top_k_kernel, top_k, SPARE_BITS[dtype])
        self.propose = launcher(propose_kernel, propose_warps, probs, group, groups, measure.chunk)
        self.measure = reader(measure_kernel, measure, probs)
        self.decide = reader(decide_kernel, decide, probs, measure.chunk)

    def __call__(self, batch: Batch, generator: torch.Generator | None, out: Tensor) -> None:
        """Write the tokens into the contiguous `out`. The scores' device must be current."""
        scores, _, size, vocab_size, *settings = batch
        if scores.stride(1) != 1:
            scores = scores.contiguous()
        height, width = scores.shape
        device, stride = scores.device, scores.stride(0)
        readable = readable_length(vocab_size, width)
        scratch = torch.empty(size * self._words, dtype=torch.float32, device=device)
        common = (scores, stride, readable, vocab_size, scratch)
        layout = (scores.data_ptr() % 16, stride, readable)
        stream = triton.runtime.driver.active.get_current_stream(device.index) if out.is_cuda else 0

        entropy, seed, offset = _randomness(generator, device)
        kinds = [getattr(value, "dtype", None) for value in (*settings, entropy)]
        last_request = 0 if batch.requests is None else batch.request_count - 1
        self.scan(
            (size * self._scan_programs, 1, 1), stream, (layout, *kinds),
            *common, *settings, entropy, height - 1, last_request, seed, offset,
        )  # fmt: skip
        if isinstance(batch.top_k, Tensor) or batch.top_k > 1:
            self.top_k((size, 1, 1), stream, layout, *common)
        nucleus = isinstance(batch.top_p, Tensor) or 0 < batch.top_p < 1
        self.propose((size, _CANDIDATES if nucleus else 1, 1), stream, layout, *common, out)
        if nucleus:
            workers = min(self._workers, size * self._most_jobs)
            self.measure((workers, 1, 1), stream, layout, *common)
            self.decide((size, 1, 1), stream, layout, *common, out)


def draw(batch: Batch, generator: torch.Generator | None, out: Tensor | None = None) -> Tensor:
    """Return the tokens, in `out` if given, which must be contiguous."""
    device = batch.scores.device
    if out is None:
        out = torch.empty(batch.size, dtype=torch.int64, device=device)
    pipeline_for(device, batch.scores.dtype, batch.vocab_size, batch.from_probs)(
        batch, generator, out
    )
    return out


@lru_cache(maxsize=64)
def pipeline_for(
    device: torch.device, dtype: torch.dtype, vocab_size: int, probs: bool
) -> Pipeline:
    return Pipeline(device, dtype, vocab_size, probs, tune(vocab_size, dtype))


def _randomness(
    generator: torch.Generator | None, device: torch.device
) -> tuple[Tensor | None, int, int]:
    """Take one random int64: in a tensor, or as the state from which the kernel computes it.

    The state saves a launch, but a CUDA graph would freeze it.
    """
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return twin.entropy(generator, device), 0, 0
    if generator is None:
        generator = torch.cuda.default_generators[device.index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    return None, seed - 2**64 if seed >= 2**63 else seed, offset
