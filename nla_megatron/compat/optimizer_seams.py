"""Seams into Megatron's optimizer step."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from nla_megatron.compat.patching import override, overriding, wrap
from nla_megatron.compat.types import Optimizer


def step_if_finite(optimizer: Optimizer) -> float:
    """Take `optimizer.step()` unless the gradient's norm is not finite, and return that norm.

    Megatron would apply such a gradient, unless it scales the loss.
    """
    measure, update = optimizer.get_grad_norm, optimizer.step_with_ready_grads
    norms: list[float] = []

    def get_grad_norm() -> Any:
        norms.append(float(norm := measure()))
        return norm

    def step_with_ready_grads() -> bool:
        return math.isfinite(norms[-1]) and update()

    with overriding(
        optimizer, get_grad_norm=get_grad_norm, step_with_ready_grads=step_with_ready_grads
    ):
        optimizer.step()
    return norms[-1]


@functools.cache
def fuse_steps_without_apex() -> None:
    """Without Apex or TE, Megatron's Adam and clipping pass over every tensor a dozen times."""
    from megatron.core.optimizer import clip_grads, distrib_optimizer

    def build(original: Any, megatrons: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(megatrons, optimizer, *args, **kwargs)
        if isinstance(optimizer, torch.optim.Adam):
            # Only during a step, so that checkpoints stay as they are.
            optimizer.register_step_pre_hook(lambda adam, *_: _set_fused(adam, True))
            optimizer.register_step_post_hook(lambda adam, *_: _set_fused(adam, None))

    def measure(chunk: int, flag: Tensor, lists: Any, *unused: Any) -> Any:
        return torch.nn.utils.get_total_norm(lists[0])[None], None

    def scale(chunk: int, flag: Tensor, lists: Any, factor: float) -> None:
        torch._foreach_mul_(lists[0], factor)

    if torch.cuda.is_available() and not distrib_optimizer.HAVE_APEX_OR_TE:
        wrap("megatron.core.optimizer.optimizer:MegatronOptimizer.__init__", build)
        override(clip_grads, l2_norm_impl=measure, multi_tensor_scale_impl=scale)


def _set_fused(adam: torch.optim.Optimizer, fused: bool | None) -> None:
    """The fused kernel wants its step counts on the GPU."""
    for group in adam.param_groups:
        group["fused"] = fused
    if states := [state for state in adam.state.values() if "step" in state]:
        counts = torch.stack([state["step"] for state in states]).to("cuda" if fused else "cpu")
        for state, count in zip(states, counts, strict=True):
            state["step"] = count.clone()
