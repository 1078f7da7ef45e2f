"""Rotary positions in one kernel, for a decoding step.

Megatron's own fusion needs Transformer Engine, and without it each layer launches a dozen.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rotate_kernel(  # type: ignore[no-untyped-def]
    heads,
    angles,
    positions,
    token_stride,
    head_stride,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    angle = tl.load(angles + tl.load(positions + token) * 2 * HALF + channel, channel < HALF)
    cos, sin = tl.cos(angle), tl.sin(angle)
    first = heads + token * token_stride + head * head_stride + channel
    live = (head < HEADS) & (channel < HALF)
    x, y = tl.load(first, live).to(tl.float32), tl.load(first + HALF, live).to(tl.float32)
    tl.store(first, x * cos - y * sin, live)
    tl.store(first + HALF, y * cos + x * sin, live)


def rotate_in_place(heads: Tensor, angles: Tensor, positions: Tensor) -> None:
    """Apply RoPE to `heads` `[t, h, d]`. Row `positions[i]` of `angles` turns token `i`."""
    assert heads.stride(2) == 1 and angles.is_contiguous() and angles.dtype == torch.float32
    count, half = heads.shape[1], angles.shape[-1] // 2
    _rotate_kernel[(len(heads),)](
        *(heads, angles, positions, *heads.stride()[:2]),
        *(count, half, triton.next_power_of_2(count), triton.next_power_of_2(half)),
    )
