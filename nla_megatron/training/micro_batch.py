"""One rank's share of a micro-batch, worked out on the CPU so that the GPU never waits."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from nla_megatron.compat.devices import to_device
from nla_megatron.compat.types import Config
from nla_megatron.injection.plan import NO_SITE, Plan
from nla_megatron.models.packing import packing_of
from nla_megatron.models.zigzag import rank_positions
from nla_megatron.training.prompt_sharing import shared_lengths
from nla_megatron.training.sample_stream import Batch, plan_of


@dataclass(frozen=True)
class MicroBatch:
    """`tokens`, `positions` and the plan are `[B, S]`, or `[1, T]` when packed."""

    tokens: Tensor
    positions: Tensor
    plan: Plan
    has_sites: bool
    """On any rank."""
    packing: PackedSeqParams | None
    loss_rows: Tensor
    """`[n]`: the positions that carry loss, counted through Megatron's `[S, B]` order."""
    labels: Tensor
    loss_samples: Tensor
    """`[n]`: the sample that each of those positions is in."""
    sample_numbers: Tensor
    """For each sample, which one of the data it is."""
    loss_mask: Tensor
    """`[n]`: zero for the few rows that only make `n` divide evenly."""

    @classmethod
    def of(
        cls, batch: Batch, config: Config, cp_rank: int, *, packed: bool, shares: bool = False
    ) -> Self:
        """With `shares`, packed rows leave out the start that they have in common."""
        samples, width = batch["tokens"].shape
        cp_size, plan, packing = config.context_parallel_size, plan_of(batch), None
        if packed:
            shared = shared_lengths(batch) if shares else torch.zeros(samples, dtype=torch.long)
            where, bounds = _pack(batch["nla_length"], shared, width, config)
            where = where[None, rank_positions(bounds, len(where), cp_rank, cp_size)]
            packing = packing_of(bounds, shared, config)
        else:
            kept = rank_positions(torch.tensor([0, width]), width, cp_rank, cp_size)
            where = torch.arange(samples * width).view(samples, width)[:, kept]

        def take(values: Tensor, filler: int = 0) -> Tensor:
            return F.pad(values.flatten(), (0, 1), value=filler)[where]

        rows = take(batch["loss_mask"]).T.flatten().nonzero().flatten()
        # A context-parallel rank may hold no response at all, and must still run the head.
        spare = -len(rows) % _alignment(config) if len(rows) else _alignment(config)
        loss_mask, rows = F.pad(torch.ones(len(rows)), (0, spare)), F.pad(rows, (0, spare))
        return cls(
            tokens=to_device(take(batch["tokens"])),
            positions=to_device(take(batch["position_ids"])),
            plan=Plan(to_device(take(plan.slots, NO_SITE)), to_device(plan.vectors)),
            has_sites=bool((plan.slots != NO_SITE).any()),
            packing=packing,
            loss_rows=to_device(rows),
            labels=to_device(take(batch["labels"]).T.flatten()[rows]),
            loss_samples=to_device(where.T.flatten()[rows].clamp(min=0) // width),
            sample_numbers=to_device(batch["nla_number"]),
            loss_mask=to_device(loss_mask),
        )


def _alignment(config: Config) -> int:
    """Return the multiple of tokens that shards evenly, and that the matrix kernels want."""
    return config.tensor_model_parallel_size * (32 if config.fp8 or config.fp4 else 8)


def _pack(lengths: Tensor, shared: Tensor, width: int, config: Config) -> tuple[Tensor, Tensor]:
    """Return each packed token's place in the flattened batch, -1 for padding, and the bounds."""
    cp_size = config.context_parallel_size
    chunks = 2 * cp_size if cp_size > 1 else 1
    padded = lengths - shared + -lengths % chunks
    # Padding counts as part of the last row, where causal attention hides it.
    padded[-1] += -padded.sum() % math.lcm(chunks, cp_size * _alignment(config))
    bounds = F.pad(padded.cumsum(0), (1, 0))
    sample = torch.repeat_interleave(padded)
    position = torch.arange(len(sample)) - bounds[sample] + shared[sample]
    return torch.where(position < lengths[sample], sample * width + position, -1), bounds
