"""Sampling from a vocabulary that is split over ranks, without gathering the logits.

Each token has a *place*, an integer that rises as the logit falls and, among equals, as the id
rises. A filter keeps the places up to a cut, which the ranks find a digit at a time from summed
histograms. Rejection would need as many exchanges as the data asks for, so the host would have to
wait for the GPU to learn when to stop. Here the dtype and the vocabulary fix their number.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from nla_megatron.sampling import twin
from nla_megatron.sampling.batch import Batch
from nla_megatron.sampling.shard import Shard
from nla_megatron.sampling.shard_kernels import TritonShard

DIGIT_BITS = 7
_NO_CUT = 2**63 - 1


def draw(batch: Batch, generator: torch.Generator | None, group: dist.ProcessGroup) -> Tensor:
    """Return the same tokens on every rank of `group`, each of which passes its own shard."""
    first_id = group.rank() * batch.scores.shape[1]
    shard = (TritonShard if batch.scores.is_cuda else Shard)(batch, first_id)
    top_k, top_p = twin.per_row(batch, batch.top_k), twin.per_row(batch, batch.top_p)

    best = shard.best_place()
    dist.all_reduce(best, dist.ReduceOp.MIN, group)
    cut = torch.full_like(best, _NO_CUT)
    if isinstance(batch.top_k, Tensor) or batch.top_k > 1:
        # Stopping above the id's digits keeps every token that ties with the k-th.
        found = _search(shard, group, None, cut, shard.id_bits, lambda _: top_k.long() - 1)
        cut = torch.where(top_k > 0, found, cut)
    if isinstance(batch.top_p, Tensor) or 0 < batch.top_p < 1:
        found = _search(shard, group, best, cut, 0, lambda total: (total * top_p.double()).long())
        cut = torch.where((top_p > 0) & (top_p < 1), found.minimum(cut), cut)

    winner = shard.fastest(best, cut, twin.streams(batch, generator))
    dist.all_reduce(winner, dist.ReduceOp.MAX, group)
    random = (twin.per_row(batch, batch.temperature) > 0) & (top_k != 1) & (winner >= 0)
    return (torch.where(random, winner, best) % 2**shard.id_bits)[:, 0]


def _search(
    shard: Shard,
    group: dist.ProcessGroup,
    best: Tensor | None,
    cut: Tensor,
    lowest_bit: int,
    allow: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the last place that has at most `allow(total)` ahead of it, of those up to `cut`.

    That measures weight, relative to the token at `best`, or without `best` counts tokens.
    """
    prefix, allowance = torch.zeros_like(cut), None
    for high in range(shard.place_bits, lowest_bit, -DIGIT_BITS):
        bits = min(DIGIT_BITS, high - lowest_bit)
        bins = shard.histogram(best, cut, prefix, high - bits, bits)
        dist.all_reduce(bins, dist.ReduceOp.SUM, group)
        if allowance is None:
            allowance = allow(bins.sum(-1, keepdim=True))
        ahead = bins.cumsum(-1) - bins
        digit = (ahead[:, 1:] <= allowance).sum(-1, keepdim=True)
        allowance = allowance - ahead.gather(-1, digit)
        prefix = digit.add(prefix, alpha=2**bits)
    return (prefix + 1) * 2**lowest_bit - 1
