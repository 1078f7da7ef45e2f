"""This rank's tensors as pieces of the whole model's, whatever the layout or layer spec.

Megatron's checkpoint format already says where each shard belongs, under one set of names. Import,
export and gradient checks all read that, so none of them knows how any layer is split.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from nla_megatron.compat.types import Model


@dataclass(frozen=True)
class Piece:
    """`data` is the block at `offset` of the whole tensor `name`, which has `shape`."""

    name: str
    data: Tensor
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    is_replica: bool

    @property
    def where(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.offset, self.data.shape, strict=True))


View = Callable[[Tensor], Tensor]
"""What to take of each parameter: its values, say, or its gradient."""


def shards(chunks: Sequence[Model], of: View = Tensor.detach) -> Iterator[ShardedTensor]:
    """Yield Megatron's description of each part of each parameter, with a view as its data."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    for chunk in chunks:
        for entry in chunk.sharded_state_dict(metadata=metadata).values():
            if isinstance(entry, ShardedTensorFactory):
                yield from entry.build_fn(entry.key, of(entry.data), entry.replica_id, None)
            elif isinstance(entry, ShardedTensor):
                view = of(entry.data)
                yield replace(entry, data=view, dtype=view.dtype)


def stacks_layers(shard: ShardedTensor) -> bool:
    """Whether the first axis counts layers. Otherwise the key holds the layer's number."""
    return bool(re.search(r"\.layers\.\D", shard.key))


def pieces(chunks: Sequence[Model], of: View = Tensor.detach) -> list[Piece]:
    return [_piece(shard) for shard in shards(chunks, of)]


def _piece(shard: ShardedTensor) -> Piece:
    """Move the axes that stack layers, and experts, into the name."""
    name, stacked = shard.key, shard.prepend_axis_num
    indices = list(shard.global_offset[:stacked])
    if stacks_layers(shard):
        name = name.replace(".layers.", f".layers.{indices.pop(0)}.", 1)
    name += "".join(f"[{index}]" for index in indices)
    replica = shard.replica_id if isinstance(shard.replica_id, tuple) else (shard.replica_id,)
    offset, shape = shard.global_offset[stacked:], shard.global_shape[stacked:]
    return Piece(name, shard.data, offset, shape, any(replica))


def gather_whole(local: Sequence[Piece]) -> Iterator[tuple[str, Tensor]]:
    """On rank 0, yield each whole tensor on the CPU, one at a time. All ranks must iterate."""
    by_name = defaultdict(list)
    for piece in local:
        by_name[piece.name].append(piece)
    names: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(names, set(by_name))
    for name in sorted(set().union(*names)):
        mine = [
            (piece.shape, piece.where, piece.data.to("cpu", copy=True))
            for piece in by_name[name]
            if not piece.is_replica
        ]
        by_rank: Any = [None] * len(names) if dist.get_rank() == 0 else None
        dist.gather_object(mine, by_rank)
        if by_rank is not None:
            parts = [part for rank_parts in by_rank for part in rank_parts]
            whole = torch.empty(parts[0][0], dtype=parts[0][2].dtype)
            for _, where, data in parts:
                whole[where] = data
            yield name, whole
