"""RMSNorm for a decoding step, whose few rows torch's kernel takes twice as long over."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rms_norm_kernel(  # type: ignore[no-untyped-def]
    hidden, weight, out, eps, SHIFT: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
):
    column = tl.arange(0, PADDED)
    place, live = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    values = tl.load(hidden + place, live, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, live).to(tl.float32) + SHIFT
    tl.store(out + place, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gain, live)


def rms_norm(hidden: Tensor, weight: Tensor, *, eps: float, zero_centered: bool) -> Tensor:
    """Normalise the last axis, with no backward. A `zero_centered` gain is `1 + weight`."""
    hidden, width = hidden.contiguous(), len(weight)
    out, padded = torch.empty_like(hidden, dtype=weight.dtype), triton.next_power_of_2(width)
    _rms_norm_kernel[(hidden.numel() // width,)](
        *(hidden, weight, out, eps, int(zero_centered), width, padded),
        num_warps=min(max(padded // 512, 1), 16),
    )
    return out
