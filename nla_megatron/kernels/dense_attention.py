"""Attention in plain torch, with the soft cap on scores that its fused kernels lack."""

import torch
import torch.nn.functional as F
from torch import Tensor

QUERIES_AT_ONCE = 512
"""Capped scores are held in memory, so long inputs go in parts."""

_WIDEST_GROUPED_HEAD = 256
"""torch's fused kernel for wider heads takes no shared keys, and its fallback keeps every score."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    seen: Tensor | None,
    scale: float,
    cap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend over `[b, heads, s, d]`, where `seen` `[..., queries, keys]` is true.

    Without a cap, `seen` may be None for a square causal mask.
    """
    group = query.shape[1] // key.shape[1]
    if not cap:
        if query.shape[-1] > _WIDEST_GROUPED_HEAD:
            key, value = (tensor.repeat_interleave(group, dim=1) for tensor in (key, value))
        return F.scaled_dot_product_attention(
            query, key, value, seen, dropout, is_causal=seen is None, scale=scale, enable_gqa=True
        )
    assert seen is not None
    key, value = (tensor.repeat_interleave(group, dim=1) for tensor in (key.float(), value))

    def part(query: Tensor, seen: Tensor) -> Tensor:
        scores = (query.float() @ key.mT * (scale / cap)).tanh() * cap
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        return F.dropout(weights, dropout).to(value.dtype) @ value

    parts = map(part, query.split(QUERIES_AT_ONCE, -2), seen.split(QUERIES_AT_ONCE, -2))
    return torch.cat(list(parts), -2)
