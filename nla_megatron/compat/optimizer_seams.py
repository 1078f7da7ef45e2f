"""Megatron's optimizer applies a gradient that is not finite, unless it scales the loss."""

import math
from typing import Any

from nla_megatron.compat.patching import overriding


def step_if_finite(optimizer: Any) -> float:
    """Take `optimizer.step()` unless the gradient's norm is not finite, and return that norm."""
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
