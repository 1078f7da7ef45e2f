"""A frozen linear layer's low-rank updates, with no copy of a wide tensor in either direction.

Such a copy would take longer than the narrow products themselves.
"""

from collections.abc import Sequence
from itertools import batched, chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.kernels import AutogradContext

type Factors = tuple[Tensor, Tensor, float]
"""`a` `[r, in]`, `b` `[out, r]` and a scale: an update of `scale * b @ a`."""


def adapted_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, updates: Sequence[Factors]
) -> Tensor:
    """`F.linear`, as if `updates` were added to `weight`. It and the bias get no gradient."""
    return _AdaptedLinear.apply(hidden, weight, bias, *chain(*updates))


def add_product(output: Tensor, narrow: Tensor, b: Tensor) -> Tensor:
    """`output + narrow @ b.T`, written over `output`, which no layer's backward may read."""
    return _AddProduct.apply(output, narrow, b)


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: AutogradContext, hidden: Tensor, weight: Tensor, bias: Any, *updates: Any
    ) -> Tensor:
        rows, output, saved = hidden.flatten(0, -2), F.linear(hidden, weight, bias), []
        for a, b, scale in batched(updates, 3):
            output.view(-1, len(b)).addmm_(narrow := F.linear(rows, a), b.T, alpha=scale)
            saved += [a, b, narrow]
        is_trained = any(context.needs_input_grad[3:])
        context.save_for_backward(rows if is_trained else None, weight, *saved)
        context.scales = updates[2::3]
        return output

    @staticmethod
    def backward(context: AutogradContext, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, *saved = context.saved_tensors
        of_hidden, of_output = gradient @ weight, gradient.flatten(0, -2)
        of_updates: list[Tensor | None] = []
        settings = zip(context.scales, context.needs_input_grad[3::3], strict=True)
        for (a, b, narrow), (scale, is_trained) in zip(batched(saved, 3), settings, strict=True):
            of_hidden.view(-1, a.shape[1]).addmm_(of_narrow := of_output @ b, a, alpha=scale)
            # With beta at 0, the first argument only gives the shape.
            of_a = a.addmm(of_narrow.T, rows, beta=0, alpha=scale) if is_trained else None
            of_b = b.addmm(of_output.T, narrow, beta=0, alpha=scale) if is_trained else None
            of_updates += [of_a, of_b, None]
        return of_hidden, None, None, *of_updates


class _AddProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: AutogradContext, output: Tensor, narrow: Tensor, b: Tensor) -> Tensor:
        context.save_for_backward(narrow, b)
        total = output.data.contiguous()
        total.view(-1, len(b)).addmm_(narrow.flatten(0, -2), b.T)
        return total

    @staticmethod
    def backward(
        context: AutogradContext, gradient: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        (narrow, b), rows = context.saved_tensors, gradient.flatten(0, -2)
        of_b = rows.T @ narrow.flatten(0, -2) if context.needs_input_grad[2] else None
        return gradient, (rows @ b).view_as(narrow), of_b
