"""About how many weights a model has, from its flags alone."""

from collections.abc import Mapping
from typing import Any

from nla_megatron.models.architecture import Architecture
from nla_megatron.models.fused_rows import head_width


def parameters_of(architecture: Architecture, *, active: bool = False) -> int:
    """`active` counts only the experts that one token meets."""
    flags, blocks = architecture.flags, architecture.blocks
    kinds = flags.get("linear_attention_freq")
    recurrent = sum(kinds[:blocks]) if isinstance(kinds, list) else 0
    rows = (blocks - recurrent) * _attention_rows(flags)
    rows += recurrent * _delta_net_rows(flags) if recurrent else 0
    rows += blocks * (2 + architecture.is_gated) * inner_width(architecture, active=active)
    is_untied = flags.get("untie_embeddings_and_output_weights") and not architecture.has_value_head
    return architecture.width * (rows + (1 + bool(is_untied)) * architecture.vocab_size)


def inner_width(architecture: Architecture, *, active: bool) -> int:
    flags = architecture.flags
    dense = flags.get("ffn_hidden_size") or 4 * architecture.width
    if not (experts := flags.get("num_experts")):
        return dense
    count = flags.get("moe_router_topk", 2) if active else experts
    return count * (flags.get("moe_ffn_hidden_size") or dense)


def _attention_rows(flags: Mapping[str, Any]) -> int:
    heads = flags["num_attention_heads"]
    groups = flags.get("group_query_attention") and flags.get("num_query_groups")
    gates = heads * bool(flags.get("attention_output_gate"))
    return (2 * (heads + (groups or heads)) + gates) * head_width(flags)


def _delta_net_rows(flags: Mapping[str, Any]) -> int:
    keys = flags["linear_num_key_heads"] * flags["linear_key_head_dim"]
    return 2 * keys + 3 * flags["linear_num_value_heads"] * flags["linear_value_head_dim"]
