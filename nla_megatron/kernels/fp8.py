"""Matrix products in FP8, with a scale for each row of the input and each row of the weight."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = tl.constexpr(torch.finfo(FP8).max)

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


def quantize(rows: Tensor, *, gated: bool = False) -> Quantized:
    """With `gated`, quantize the SwiGLU of `rows`, which is never written out in full precision."""
    if not rows.is_cuda:
        return quantize_in_torch(rows, gated=gated)
    width = rows.shape[1] // (1 + gated)
    out, padded = rows.new_empty(len(rows), width, dtype=FP8), triton.next_power_of_2(width)
    scales = rows.new_empty(len(rows), 1, dtype=torch.float32)
    _quantize_kernel[(len(rows),)](
        *(rows.contiguous(), out, scales, width, padded, int(gated)),
        num_warps=min(max(padded // 1024, 1), 16),
    )
    return out, scales


def quantize_in_torch(rows: Tensor, *, gated: bool = False) -> Quantized:
    values = rows.float()
    if gated:
        gate, value = values.chunk(2, 1)
        values = F.silu(gate) * value
    scales = values.abs().amax(1, keepdim=True).clamp(min=1e-20) / LARGEST.value
    return (values / scales).to(FP8), scales


def linear(rows: Quantized, weight: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if rows[0].is_cuda:
        scales = rows[1], weight[1].view(1, -1)
        return torch._scaled_mm(
            rows[0], weight[0].T, *scales, bias, out_dtype=dtype, use_fast_accum=True
        )
    left, right = (values.float() * scales for values, scales in (rows, weight))
    return F.linear(left, right, None if bias is None else bias.float()).to(dtype)
