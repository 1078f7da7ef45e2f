"""The passes of `shard.py` as kernels. Their atomics are on integers, so results repeat exactly."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nla_megatron.sampling.batch import Batch
from nla_megatron.sampling.noise import race
from nla_megatron.sampling.shard import Shard
from nla_megatron.sampling.tokens import LOG2_E, from_rank, read, readable_length, to_rank, weigh

_BLOCK = tl.constexpr(2048)
_NO_PLACE = tl.constexpr(2**63 - 1)


class TritonShard(Shard):
    def __init__(self, batch: Batch, first_id: int) -> None:
        super().__init__(batch, first_id)
        scores = batch.scores if batch.scores.stride(1) == 1 else batch.scores.contiguous()
        height, width = scores.shape
        if batch.rows is None:
            rows = torch.arange(height, device=scores.device)
        else:
            rows = batch.rows.long().clamp(0, height - 1)
        readable = readable_length(self.length, width)
        self._source = (scores, rows, scores.stride(0), readable, self.length, first_id)
        self._scales = LOG2_E.value / self.temperature

    def best_place(self) -> Tensor:
        return self._run(_best_kernel, self._filled(_NO_PLACE.value))

    def histogram(
        self, best: Tensor | None, cut: Tensor, prefix: Tensor, shift: int, bits: int
    ) -> Tensor:
        bins, per_unit = self._filled(0, 2**bits), 1 / self.unit
        return self._run(
            _histogram_kernel, bins, best, self._scales, cut, prefix, shift, bits, per_unit
        )

    def fastest(self, best: Tensor, cut: Tensor, streams: Tensor) -> Tensor:
        return self._run(_race_kernel, self._filled(-1), best, self._scales, cut, streams)

    def _run(self, kernel: Any, result: Tensor, *args: object) -> Tensor:
        if self.length:
            grid = (self.batch.size, triton.cdiv(self.length, _BLOCK.value))
            kernel[grid](self._source, result, *args, self.spare_bits, self.id_bits)
        return result


@triton.jit
def _best_kernel(
    source: tl.tuple, best: tl.tensor, SPARE: tl.constexpr, ID_BITS: tl.constexpr
) -> None:
    _, _, places, real = _read_block(source, SPARE, ID_BITS)
    lowest = tl.min(tl.where(real, places, _NO_PLACE), 0)
    tl.atomic_min(best + tl.program_id(0), lowest, sem="relaxed")


@triton.jit(do_not_specialize=["shift", "bits"])
def _histogram_kernel(
    source: tl.tuple,
    bins: tl.tensor,
    best: tl.tensor,
    scales: tl.tensor,
    cut: tl.tensor,
    prefix: tl.tensor,
    shift: tl.tensor,
    bits: tl.tensor,
    per_unit: tl.tensor,
    SPARE: tl.constexpr,
    ID_BITS: tl.constexpr,
) -> None:
    draw = tl.program_id(0).to(tl.int64)
    values, _, places, real = _read_block(source, SPARE, ID_BITS)
    digits = (places >> shift) - (tl.load(prefix + draw) << bits)
    counted = real & (places <= tl.load(cut + draw)) & (digits >> bits == 0)
    if tl.max(counted.to(tl.int32), 0) > 0:
        if best is None:
            amounts = counted.to(tl.int64)
        else:
            amounts = (_weights(values, best, scales, SPARE, ID_BITS) * per_unit).to(tl.int64)
        mask = counted & (amounts > 0)
        tl.atomic_add(bins + (draw << bits) + digits, amounts, mask=mask, sem="relaxed")


@triton.jit
def _race_kernel(
    source: tl.tuple,
    winner: tl.tensor,
    best: tl.tensor,
    scales: tl.tensor,
    cut: tl.tensor,
    streams: tl.tensor,
    SPARE: tl.constexpr,
    ID_BITS: tl.constexpr,
) -> None:
    draw = tl.program_id(0)
    values, ids, places, real = _read_block(source, SPARE, ID_BITS)
    kept = real & (places <= tl.load(cut + draw))
    if tl.max(kept.to(tl.int32), 0) > 0:
        weights = tl.where(kept, _weights(values, best, scales, SPARE, ID_BITS), 0.0)
        speeds = race(weights, tl.load(streams + draw), ids)
        entries = (speeds.to(tl.int32, bitcast=True).to(tl.int64) << 32) + ids
        tl.atomic_max(winner + draw, tl.max(entries, 0), sem="relaxed")


@triton.jit
def _read_block(source: tl.tuple, SPARE: tl.constexpr, ID_BITS: tl.constexpr) -> tl.tuple:
    """Return this program's scores, their ids and places, and which of them are tokens."""
    scores, rows, stride, readable, length, first_id = source
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    values = read((scores + tl.load(rows + tl.program_id(0)) * stride, readable, length), columns)
    depth = (1 << (31 - SPARE)) - to_rank(values, SPARE).to(tl.int64)
    return values, first_id + columns, (depth << ID_BITS) + first_id + columns, columns < length


@triton.jit
def _weights(
    values: tl.tensor,
    best: tl.tensor,
    scales: tl.tensor,
    SPARE: tl.constexpr,
    ID_BITS: tl.constexpr,
) -> tl.tensor:
    draw = tl.program_id(0)
    rank = (1 << (31 - SPARE)) - (tl.load(best + draw) >> ID_BITS)
    weights = weigh(values, from_rank(rank.to(tl.int32), SPARE), tl.load(scales + draw), False)
    return tl.where(weights > 0, weights, 0.0)  # an infinite top makes NaN
