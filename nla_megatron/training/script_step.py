"""Injecting around a pretrain script's own `forward_step`, which knows nothing of vectors."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.utils import get_batch_on_this_cp_rank, unwrap_model
from torch import Tensor

from nla_megatron.compat.devices import to_device
from nla_megatron.compat.types import Model
from nla_megatron.errors import InjectionError
from nla_megatron.injection.plan import Plan
from nla_megatron.models.injector import injecting
from nla_megatron.training.sample_stream import Batch, plan_of


def with_injection(forward_step: Callable[..., Any]) -> Callable[..., Any]:
    """Return `forward_step`, running under the plan of each micro-batch that it draws."""
    compared = False

    def step(data_iterator: Iterator[Batch], model: Model, *args: Any, **kwargs: Any) -> Any:
        nonlocal compared
        batch = next(data_iterator)
        whole = plan_of(batch)
        plan = Plan(to_device(_on_this_cp_rank(whole.slots)), to_device(whole.vectors))
        if not compared and (chunk := unwrap_model(model)).pre_process:
            _compare_next_tokens(chunk.embedding, _on_this_cp_rank(batch["tokens"]))
            compared = True
        # A copy, since scripts change it and Megatron may replay it.
        plain = {key: value for key, value in batch.items() if not key.startswith("nla_")}
        with injecting(model, plan):
            return forward_step(iter([plain]), model, *args, **kwargs)

    return step


def _on_this_cp_rank(like_tokens: Tensor) -> Tensor:
    group = parallel_state.get_context_parallel_group()
    return get_batch_on_this_cp_rank({"tokens": like_tokens}, False, group)["tokens"]


def _compare_next_tokens(embedding: torch.nn.Module, expected: Tensor) -> None:
    """Check once that the script hands the model the tokens that the plan was sliced like."""

    def compare(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        hook.remove()
        tokens = args[0] if args else kwargs["input_ids"]
        if not torch.equal(tokens.cpu(), expected):
            raise InjectionError(
                "the script's forward_step gave the model other tokens than its batch held, so "
                "the vectors would land on the wrong ones. It must not shift, reorder or repack "
                "`tokens`, beyond Megatron's get_batch_on_this_cp_rank."
            )

    hook = embedding.register_forward_pre_hook(compare, with_kwargs=True)
