"""The end of a Gated DeltaNet, `rms_norm(heads) * gain * silu(gate)`, in one kernel each way.

In torch it keeps four float32 copies for the backward. `delta_rule.py` names the shapes.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

_HEADS = 16
"""What one program takes."""


def gated_norm(heads: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Map `[t, h, v]` to `[t, h * v]`, in the precision of `gate` `[t, g, h / g * v]`."""
    run = gated_norm_in_triton if gate.is_cuda else gated_norm_in_torch
    return run(heads, gate, gain, eps)


def gated_norm_in_torch(heads: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    normed = F.rms_norm(heads.float(), gain.shape, gain.float(), eps)
    return (normed.flatten(1) * F.silu(gate.float().flatten(1))).to(gate.dtype)


def gated_norm_in_triton(heads: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    assert gate.stride(2) == 1
    return _GatedNorm.apply(heads.contiguous(), gate, gain, eps)


@triton.jit(do_not_specialize=["count"])
def _gated_norm_kernel(  # type: ignore[no-untyped-def]
    heads,
    gates,
    gains,
    out,
    to_heads,
    to_gates,
    to_gains,
    count,
    eps,
    TOKEN_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    V: tl.constexpr,
    PADDED_V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write the result to `out`, or, given where gradients go, read the result's from `out`."""
    program, v = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_V)
    row = program * BLOCK + tl.arange(0, BLOCK)[:, None]
    place, live = row * V + v[None, :], (row < count) & (v < V)[None, :]
    head = row % HEADS
    start = row // HEADS * TOKEN_STRIDE + head // GROUP_SIZE * GROUP_STRIDE + head % GROUP_SIZE * V
    x = tl.load(heads + place, live, other=0.0).to(tl.float32)
    gate = tl.load(gates + start + v[None, :], live, other=0.0).to(tl.float32)
    gain = tl.load(gains + v, v < V, other=0.0).to(tl.float32)[None, :]
    scale = tl.rsqrt(tl.sum(x * x, 1) / V + eps)[:, None]
    normed, share = x * scale, tl.sigmoid(gate)
    if to_heads is None:
        tl.store(out + place, normed * gain * gate * share, live)
    else:
        through = tl.load(out + place, live, other=0.0).to(tl.float32) * share
        tl.store(to_gates + place, through * normed * gain * (1 + gate * (1 - share)), live)
        tl.store(to_gains + program * V + v, tl.sum(through * gate * normed, 0), v < V)
        to_normed = through * gate * gain
        along = tl.sum(to_normed * normed, 1)[:, None] / V
        tl.store(to_heads + place, (to_normed - normed * along) * scale, live)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, heads: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
        context.save_for_backward(heads, gate, gain, torch.tensor(eps, device="cpu"))
        out = gate.new_empty(len(heads), heads.shape[1:].numel())
        _launch(heads, gate, gain, eps, out, None, None, None)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        heads, gate, gain, eps = context.saved_tensors
        to_heads, to_gate = torch.empty_like(heads), gate.new_empty(gate.shape)
        programs = triton.cdiv(heads.shape[:2].numel(), _HEADS)
        to_gain = gain.new_empty(programs, len(gain), dtype=torch.float32)
        _launch(heads, gate, gain, eps.item(), gradient.contiguous(), to_heads, to_gate, to_gain)
        return to_heads, to_gate, to_gain.sum(0).to(gain.dtype), None


def _launch(heads: Tensor, gate: Tensor, gain: Tensor, eps: float, *others: Tensor | None) -> None:
    tokens, count, width = heads.shape
    _gated_norm_kernel[(triton.cdiv(tokens * count, _HEADS),)](
        *(heads, gate, gain, *others, tokens * count, eps, *gate.stride()[:2]),
        *(count, count // gate.shape[1], width, triton.next_power_of_2(width), _HEADS),
    )
