"""Matrix products in FP8, with a scale for each row of the input and each row of the weight."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = tl.constexpr(torch.finfo(FP8).max)
ALIGNMENT = 16
"""A weight's sizes must be multiples of this."""

type Quantized = tuple[Tensor, Tensor]
"""`[n, w]` in FP8, and `[n, 1]` in float32. Their product is what was quantized."""


@triton.jit
def _quantize_kernel(  # type: ignore[no-untyped-def]
    rows, out, scales, WIDTH: tl.constexpr, PADDED: tl.constexpr, GATED: tl.constexpr
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    source, live = rows + row * (1 + GATED) * WIDTH + column, column < WIDTH
    values = tl.load(source, live, other=0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(source + WIDTH, live, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / LARGEST
    tl.store(scales + row, scale)
    tl.store(out + row * WIDTH + column, (values * (1 / scale)).to(tl.float8e4nv), live)


def quantize(rows: Tensor) -> Quantized:
    values = rows.float()
    scales = values.abs().amax(1, keepdim=True).clamp(min=1e-20) / LARGEST.value
    return (values / scales).to(FP8), scales


def linear(rows: Tensor, weight: Quantized, bias: Tensor | None, *, gated: bool = False) -> Tensor:
    """`F.linear` of the quantized `rows`, or with `gated` of their SwiGLU."""
    if not rows.is_cuda:
        return _linear_in_torch(rows, weight, bias, gated).to(rows.dtype)
    count, width = len(rows), weight[0].shape[1]
    # For some shapes, cuBLAS has no kernel for any other number of rows. The spares are dropped.
    values = rows.new_empty(count + -count % ALIGNMENT, width, dtype=FP8)
    scales = rows.new_empty(len(values), 1, dtype=torch.float32)
    padded = triton.next_power_of_2(width)
    _quantize_kernel[(count,)](
        *(rows.contiguous(), values, scales, width, padded, int(gated)),
        num_warps=min(max(padded // 1024, 1), 16),
    )
    operands = values, weight[0].T, scales, weight[1].view(1, -1)
    return torch._scaled_mm(*operands, bias, out_dtype=rows.dtype, use_fast_accum=True)[:count]


def _linear_in_torch(rows: Tensor, weight: Quantized, bias: Tensor | None, gated: bool) -> Tensor:
    if gated:
        gate, value = rows.float().chunk(2, 1)
        rows = F.silu(gate) * value
    left, right = (values.float() * scales for values, scales in (quantize(rows), weight))
    return F.linear(left, right, None if bias is None else bias.float())
