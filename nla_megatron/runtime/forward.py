"""One batch through all pipeline stages, without gradients or a cache."""

import contextlib
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from nla_megatron.compat.devices import device
from nla_megatron.errors import InputError
from nla_megatron.injection.plan import NO_SITE, Plan
from nla_megatron.models.injector import Injector


@torch.no_grad()
def run_forward(
    model: Any,
    tokens: Tensor,
    plan: Plan | None = None,
    *,
    output: Literal["head", "hidden"] = "head",
) -> Tensor:
    """Return `[B, S, ...]` on every rank of the model: the head's output, or its input.

    Rows of `tokens` `[B, S]` may be padded on the right, where causal attention hides them.
    """
    if hasattr(model, "encoder"):
        raise InputError("this command needs a decoder-only model, not an encoder-decoder.")
    config, groups = model.config, model.pg_collection
    batch, length = tokens.shape
    shards = groups.tp.size() if config.sequence_parallel else 1
    padding = (0, -length % shards)
    tokens = F.pad(tokens.to(device()), padding)
    positions = torch.arange(tokens.shape[1], device=device()).clamp(max=length - 1)
    injecting: Any = contextlib.nullcontext()
    if plan is not None:
        slots = F.pad(plan.slots.to(device()), padding, value=NO_SITE)
        injecting = Injector.of(model).applying(Plan(slots, plan.vectors))

    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=config.params_dtype, device=device())

    if not model.pre_process:
        received = empty(tokens.shape[1] // shards, batch, config.hidden_size)
        dist.recv(received, group=groups.pp, group_src=groups.pp.rank() - 1)
        model.set_input_tensor(received)

    def whole_hidden(hidden_states: Tensor, **unused: Any) -> Tensor:
        if config.sequence_parallel:
            gather = tensor_parallel.gather_from_sequence_parallel_region
            hidden_states = gather(hidden_states, group=groups.tp)
        return hidden_states.transpose(0, 1).contiguous()

    with injecting:
        result = model(
            tokens,
            positions.expand_as(tokens),
            None,
            runtime_gather_output=True,
            output_processor=whole_hidden if output == "hidden" else None,
        )

    if not model.post_process:
        dist.send(result.contiguous(), group=groups.pp, group_dst=groups.pp.rank() + 1)
    if groups.pp.size() > 1:
        last, shape = groups.pp.size() - 1, [result.shape]
        dist.broadcast_object_list(shape, group=groups.pp, group_src=last)
        result = result if model.post_process else empty(*shape[0])
        dist.broadcast(result, group=groups.pp, group_src=last)
    # Even under no_grad, Megatron marks some outputs as needing a gradient.
    return result.detach()[:, :length]
