"""Labels' log-probabilities from logits in their own precision, with one read each way.

Megatron's cross-entropy makes a float32 copy of the logits, and passes over it a dozen times.
"""

from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def _log_sum_exp_kernel(logits, totals, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    top, mass = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WIDTH + column, column < WIDTH, other=-float("inf"))
        values = values.to(tl.float32)
        new_top = tl.maximum(top, tl.max(values))
        mass = mass * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
    tl.store(totals + row, top + tl.log(mass))


@triton.jit
def _gradient_kernel(  # type: ignore[no-untyped-def]
    logits, labels, totals, gradient, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * WIDTH + column, column < WIDTH).to(tl.float32)
    surprise = (column == tl.load(labels + row)) - tl.exp(values - tl.load(totals + row))
    tl.store(out + row * WIDTH + column, surprise * tl.load(gradient + row), column < WIDTH)


def log_probs(logits: Tensor, labels: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Return float32 `[n]` for `logits` `[n, V]`, which are a shard on each rank of `group`."""
    return _LogProbs.apply(logits.contiguous(), labels, group)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, group: Any) -> Tensor:
        rows, width = logits.shape
        totals = logits.new_empty(rows, dtype=torch.float32)
        _log_sum_exp_kernel[(rows,)](logits, totals, width, _BLOCK)
        labels = labels - (group.rank() * width if group else 0)
        nearest = labels.clamp(0, width - 1)
        chosen = logits.gather(1, nearest[:, None])[:, 0].float().where(nearest == labels, 0)
        if group and group.size() > 1:
            shards = totals.new_empty(2 * group.size(), rows)
            dist.all_gather_into_tensor(shards, torch.stack([totals, chosen]), group)
            totals, chosen = shards[0::2].logsumexp(0), shards[1::2].sum(0)
        context.save_for_backward(logits, labels, totals)
        return chosen - totals

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, totals = context.saved_tensors
        (rows, width), out = logits.shape, torch.empty_like(logits)
        _gradient_kernel[rows, triton.cdiv(width, _BLOCK)](
            logits, labels, totals, gradient.contiguous(), out, width, _BLOCK
        )
        return out, None, None
