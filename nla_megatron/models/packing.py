"""Rows laid end to end for one forward pass, which may share the tokens that they start with.

A row that shares leaves out its first tokens, and attends to the keys and values that the row
before it has there. `bounds` say where each row's own tokens begin and end. `shared` counts, for
each row, the tokens that it leaves out.
"""

import contextlib
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from nla_megatron.compat.devices import to_device
from nla_megatron.compat.types import Config, Model
from nla_megatron.models.causal_attention import SharedPacking, takes_shared_rows
from nla_megatron.models.delta_net import GatedDeltaNet

_COUNTS_TOKENS = """moe_aux_loss_coeff moe_z_loss_coeff moe_expert_capacity_factor
moe_input_jitter_eps moe_router_enable_expert_bias moe_router_force_load_balancing""".split()


def packing_of(bounds: Tensor, shared: Tensor, config: Config) -> PackedSeqParams:
    """Describe the rows to Megatron's attention."""
    lengths = shared + bounds.diff()
    # To Megatron, rows that share are one long sequence.
    sequences = to_device((bounds[[0, -1]] if shared.any() else bounds).int())
    common: dict[str, Any] = {
        "qkv_format": "thd",
        "cu_seqlens_q": sequences,
        "cu_seqlens_kv": sequences,
        "max_seqlen_q": int(lengths.max()),
        "max_seqlen_kv": int(lengths.max()),
        "pad_between_seqs": False,
    }
    if not shared.any():
        total = int(bounds[-1]) if config.is_hybrid_model else None
        return PackedSeqParams(**common, total_tokens=total)
    return SharedPacking(
        **common,
        query_bounds=to_device(bounds.int()),
        keys=to_device(keys_of(shared, bounds)),
        key_bounds=to_device(F.pad(lengths.cumsum(0), (1, 0)).int()),
    )


def keys_of(shared: Tensor, bounds: Tensor) -> Tensor:
    """Return, row after row, where each of its positions is among the packed tokens."""
    left_out, starts = shared.numpy()[:, None], bounds.numpy()[:-1, None]
    lengths = left_out + np.diff(bounds.numpy())[:, None]
    positions = np.arange(lengths.max())
    is_own = (left_out <= positions) & (positions < lengths)
    # A position that a row leaves out is that of the last row before it that has its own.
    places = np.maximum.accumulate(np.where(is_own, starts + positions - left_out, -1))
    return torch.from_numpy(places[positions < lengths])


def obstacle(model: Model) -> str | None:
    """Return why sharing would change what this chunk computes, or None if it is exact."""
    config = model.config
    if config.context_parallel_size > 1:
        return "context parallelism deals out each row's positions"
    if config.hidden_dropout or config.attention_dropout:
        return "each row draws its own dropout"
    weighs_tokens = any(getattr(config, name) for name in _COUNTS_TOKENS)
    if config.num_moe_experts and (
        weighs_tokens or "sinkhorn" in config.moe_router_load_balancing_type
    ):
        return "the router's balancing counts each row's tokens"
    if not isinstance(model, GPTModel) or config.multi_latent_attention:
        return "this kind of model keeps its positions in another way"
    mixers = (block.self_attention for block in model.decoder.layers)
    kinds = (getattr(m, "core_attention", None) for m in mixers if not isinstance(m, GatedDeltaNet))
    if not all(map(takes_shared_rows, kinds)):
        return "that takes plain softmax attention, with no FP8 and no clipping"
    return None


def rotating(
    model: Model, packing: Any, positions: Tensor
) -> contextlib.AbstractContextManager[Any]:
    """Give each shared row's tokens the angles of their `positions` `[1, T]`, for one pass."""

    def choose(decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        angles = kwargs["rotary_pos_emb"]
        return args, kwargs | {"rotary_pos_emb": None if angles is None else angles[positions[0]]}

    if not isinstance(packing, SharedPacking):
        return contextlib.nullcontext()
    return model.decoder.register_forward_pre_hook(choose, with_kwargs=True)
