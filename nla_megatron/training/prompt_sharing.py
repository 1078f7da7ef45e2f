"""Computing the start that a micro-batch's rows have in common once, and not once a row.

A row leaves out the tokens up to where it first differs from the row before it, and attends to that
row's keys and values in their place. Autograd then sums their gradients. All rows share the prompt
up to the marker, and the rollouts of one vector share all of it.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nla_megatron.console import say
from nla_megatron.injection.plan import NO_SITE
from nla_megatron.models.causal_attention import SharedPacking, takes_shared_rows
from nla_megatron.training.sample_stream import Batch

_COUNTS_TOKENS = """moe_aux_loss_coeff moe_z_loss_coeff moe_expert_capacity_factor
moe_input_jitter_eps moe_router_enable_expert_bias moe_router_force_load_balancing""".split()


def obstacle(model: Any) -> str | None:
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
    kinds = (
        getattr(block.self_attention, "core_attention", None) for block in model.decoder.layers
    )
    if not all(map(takes_shared_rows, kinds)):
        return "that takes plain softmax attention, with no FP8 and no clipping"
    return None


def say_if_unshared(model: Any) -> None:
    if reason := obstacle(model):
        say(f"the prompt is computed for each row, and not once for all: {reason}.")


def shared_lengths(batch: Batch) -> Tensor:
    """Return `[B]`: how many positions each row takes from the row before it."""
    tokens, slots, vectors = batch["tokens"], batch["nla_slots"], batch["nla_vectors"]
    # One more column answers for the positions that are no site.
    same_vector = F.pad((vectors[1:] == vectors[:-1]).all(-1), (0, 1), value=True)
    same = (tokens[1:] == tokens[:-1]) & (slots[1:] == slots[:-1])
    same &= same_vector.gather(1, slots[1:].masked_fill(slots[1:] == NO_SITE, vectors.shape[1]))
    # A row keeps its last position, and those that carry its loss.
    lengths, positions = batch["nla_length"][:, None], torch.arange(tokens.shape[1])
    same &= (
        (positions < lengths[:-1]) & (positions < lengths[1:] - 1) & (batch["loss_mask"][1:] == 0)
    )
    return F.pad(same.cumprod(1).sum(1), (1, 0))


def keys_of(shared: Tensor, bounds: Tensor) -> Tensor:
    """Return, row after row, where each of its positions is among the packed tokens."""
    rows = [torch.empty(0, dtype=torch.long)]
    for count, start, end in zip(
        shared.tolist(), bounds.tolist(), bounds[1:].tolist(), strict=False
    ):
        rows.append(torch.cat([rows[-1][:count], torch.arange(start, end)]))
    return torch.cat(rows)


def rotating(model: Any, packing: Any, positions: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Give each shared row's tokens the angles of their `positions` `[1, T]`, for one pass."""

    def choose(decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        angles = kwargs["rotary_pos_emb"]
        return args, kwargs | {"rotary_pos_emb": None if angles is None else angles[positions[0]]}

    if not isinstance(packing, SharedPacking):
        return contextlib.nullcontext()
    return model.decoder.register_forward_pre_hook(choose, with_kwargs=True)
