"""SwiGLU in one kernel, with no backward. Megatron's own compiles anew for each batch size."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _swiglu_kernel(joined, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = joined + row * 2 * WIDTH + column
    gate = tl.load(source, column < WIDTH).to(tl.float32)
    value = tl.load(source + WIDTH, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * value, column < WIDTH)


def swiglu(joined: Tensor) -> Tensor:
    """Return `silu(gate) * value`, where `joined` `[..., 2 * w]` is the two side by side."""
    assert joined.is_contiguous()
    width, block = joined.shape[-1] // 2, 1024
    out = joined.new_empty(*joined.shape[:-1], width)
    _swiglu_kernel[out.numel() // width, triton.cdiv(width, block)](joined, out, width, block)
    return out
