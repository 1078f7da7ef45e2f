"""SwiGLU in one kernel each way. Megatron's own compiles anew for each batch size."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _swiglu_kernel(joined, out, gradient, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Write the result to `out`, or, given the result's `gradient`, that of `joined`."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wide, narrow, live = row * 2 * WIDTH + column, row * WIDTH + column, column < WIDTH
    gate = tl.load(joined + wide, live).to(tl.float32)
    value = tl.load(joined + wide + WIDTH, live).to(tl.float32)
    share = tl.sigmoid(gate)
    if gradient is None:
        tl.store(out + narrow, gate * share * value, live)
    else:
        through = tl.load(gradient + narrow, live).to(tl.float32) * share
        tl.store(out + wide, through * value * (1 + gate * (1 - share)), live)
        tl.store(out + wide + WIDTH, through * gate, live)


def swiglu(joined: Tensor) -> Tensor:
    """Return `silu(gate) * value`, where `joined` `[..., 2 * w]` is the two side by side."""
    return _SwiGLU.apply(joined.contiguous())


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, joined: Tensor) -> Tensor:
        context.save_for_backward(joined)
        return _launch(joined, joined.new_empty(*joined.shape[:-1], joined.shape[-1] // 2), None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        [joined] = context.saved_tensors
        return _launch(joined, torch.empty_like(joined), gradient.contiguous())


def _launch(joined: Tensor, out: Tensor, gradient: Tensor | None) -> Tensor:
    width = joined.shape[-1] // 2
    grid = (joined.shape[:-1].numel(), triton.cdiv(width, _BLOCK))
    _swiglu_kernel[grid](joined, out, gradient, width, _BLOCK)
    return out
