"""How far a distributed model's gradients are from the reference's."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.verify.reference import Reference
from nla_megatron.weights.pieces import pieces

LOSS = "loss"
FLOOR = 1e-3
"""Added to each gradient's norm, as a share of the largest: some are zero in exact arithmetic."""


def errors(model: Sequence[Any], loss: float | None, reference: Reference) -> dict[str, float]:
    """Return the relative error of the loss and of each gradient, the same on every rank."""
    for chunk in model:
        _gather_optimizer_shards(chunk)
    mine = {}
    for piece in pieces(unwrap_model(list(model)), _gradient):
        difference = piece.data.float().cpu() - reference.gradients[piece.name][piece.where]
        mine[piece.name, piece.offset] = difference.square().sum().nan_to_num(math.inf).item()
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (mine, loss))

    # Where several ranks hold a copy of one shard, the worst copy counts.
    squares: dict[str, dict[Any, float]] = collections.defaultdict(dict)
    for theirs, _ in everyone:
        for (name, offset), square in theirs.items():
            squares[name][offset] = max(square, squares[name].get(offset, 0))
    norms = {name: gradient.norm().item() for name, gradient in reference.gradients.items()}
    floor = FLOOR * max(norms.values())
    found = {
        name: sum(squares[name].values()) ** 0.5 / (norm + floor) if squares[name] else math.inf
        for name, norm in norms.items()
    }
    losses = [abs(loss / reference.loss - 1) for _, loss in everyone if loss is not None]
    return found | {LOSS: math.inf if any(map(math.isnan, losses)) else max(losses)}


def _gradient(tensor: Tensor) -> Tensor:
    """A buffer, such as the experts' bias, has none."""
    return vars(tensor)["main_grad"] if tensor.requires_grad else torch.zeros_like(tensor)


def _gather_optimizer_shards(chunk: Model) -> None:
    """The distributed optimizer leaves each rank with only its own share of the summed gradient."""
    if not chunk.ddp_config.use_distributed_optimizer:
        return
    for buckets in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
        group = buckets.intra_distributed_optimizer_instance_group
        for bucket in buckets.buckets:
            shares = list(bucket.grad_data.chunk(group.size()))
            dist.all_gather(shares, shares[group.rank()].clone(), group=group)
