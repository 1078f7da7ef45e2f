"""Where Megatron fuses several layers in one, the order in which it keeps their rows.

It keeps all that belongs to one key head together, so that a tensor-parallel shard has whole heads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class FusedRows:
    sizes: list[int]
    """The rows of each of the layers, as Hugging Face has them."""
    order: Tensor
    """For each of Megatron's rows, its place among those, laid end to end."""

    @property
    def parts(self) -> Tensor:
        """For each of Megatron's rows, the layer that it is from."""
        return torch.repeat_interleave(torch.tensor(self.sizes))[self.order]


def fused_rows(layer: str, flags: Mapping[str, Any]) -> FusedRows | None:
    """`layer` is the last part of a layer's name. `flags` may be a `TransformerConfig`'s fields."""
    if layer in ("linear_qkv", "linear_kv"):
        return _attention(flags, has_queries=layer == "linear_qkv")
    if layer not in ("in_proj", "conv1d"):
        return None
    groups, heads = flags["linear_num_key_heads"], flags["linear_num_value_heads"]
    keys, values = groups * flags["linear_key_head_dim"], heads * flags["linear_value_head_dim"]
    convolved, others = [keys, keys, values], [values, heads, heads] * (layer == "in_proj")
    rows = torch.arange(sum(convolved + others)).split(convolved + others)
    return FusedRows([sum(convolved), *others], _by_group(rows, groups))


def head_width(flags: Mapping[str, Any]) -> int:
    return flags.get("kv_channels") or flags["hidden_size"] // flags["num_attention_heads"]


def _attention(flags: Mapping[str, Any], *, has_queries: bool) -> FusedRows:
    heads, width = flags["num_attention_heads"], head_width(flags)
    groups = flags["num_query_groups"] if flags.get("group_query_attention") else heads
    gates = bool(flags.get("attention_output_gate"))
    sizes = [heads * width * (1 + gates)] * has_queries + [groups * width] * 2
    rows = list(torch.arange(sum(sizes)).split(sizes))
    if gates:  # Hugging Face has each head's gate right after its query
        rows[:1] = rows[0].view(heads, 2, width).unbind(1)
    return FusedRows(sizes, _by_group(rows, groups))


def _by_group(rows: Sequence[Tensor], groups: int) -> Tensor:
    return torch.cat([part.reshape(groups, -1) for part in rows], dim=1).flatten()
