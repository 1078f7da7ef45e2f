"""Causal attention over a paged K/V cache: in Triton, and its plain-torch twin for CPU.

Shapes: t tokens, r requests, h query heads, g K/V heads, d channels of a head, p tokens of a block.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from nla_megatron.kernels.dense_attention import attend
from nla_megatron.kernels.paged_kernels import attention_kernel, prefix_kernel

_NO_WINDOW = 2**30

SHARING_REQUESTS = 128
"""From so many on, reading a common prefix once repays the kernel that it takes."""


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


PREFILL, PREFIX, DECODE = Tiling(64, 32, 4, 2), Tiling(64, 64, 4, 2), Tiling(16, 32, 2, 2)
WIDE = Tiling(16, 32, 4, 2)
"""For heads of over 256 bytes."""


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    query_bounds: Tensor,
    key_lengths: Tensor,
    block_table: Tensor,
    *,
    longest_query: int,
    scale: float,
    look_back: int = -1,
    cap: float | None = None,
) -> Tensor:
    """Attend from `query` `[t, h, d]` to the cache `[blocks, p, g, d]`, and return `[t, h, d]`.

    Request `i` owns queries `query_bounds[i]` up to `query_bounds[i + 1]`, which are the last of
    its `key_lengths[i]` positions. Each sees itself and `look_back` positions before it, or all of
    them if that is negative. Queries that no request owns give zeros. A `cap` squashes the scores.
    """
    arguments = (query, keys, values, query_bounds, key_lengths, block_table)
    look_back = _NO_WINDOW if look_back < 0 else look_back
    if query.is_cuda:
        return attend_in_triton(*arguments, scale, look_back, cap, decode=longest_query == 1)
    return attend_in_torch(*arguments, scale, look_back, cap)


def attend_in_triton(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    query_bounds: Tensor,
    key_lengths: Tensor,
    block_table: Tensor,
    scale: float,
    look_back: int,
    cap: float | None = None,
    *,
    decode: bool,
) -> Tensor:
    assert keys.is_contiguous() and values.is_contiguous()
    assert query.stride(2) == block_table.stride(1) == 1
    (tokens, heads, dim), (_, block, groups, _) = query.shape, keys.shape
    requests, group_size = len(key_lengths), heads // groups
    decode &= tokens >= requests
    small = dim * query.element_size() <= 256
    strides = (*query.stride()[:2], block_table.stride(0))
    step: Any = (query, (keys, values), query_bounds, key_lengths, block_table, requests)
    step += ((scale / math.log(2), look_back), strides)
    model = (groups, group_size, dim, block, (cap or 0) / math.log(2))

    def tiled(tiling: Tiling) -> dict[str, int]:
        rows = max(tiling.rows, triton.next_power_of_2(group_size))
        launch = {"num_warps": tiling.warps, "num_stages": tiling.stages}
        return {"ROWS": rows, "KEYS": tiling.keys} | launch

    prefix: Any = None
    if decode and small and requests >= SHARING_REQUESTS:
        floats = partial(query.new_empty, dtype=torch.float32)
        prefix = (torch.empty_like(key_lengths), floats(tokens, heads), floats(tokens, heads))
        prefix += (floats(query.shape),)
        options = tiled(PREFIX)
        tiles = triton.cdiv(requests, options["ROWS"] // group_size)
        prefix_kernel[tiles, groups](*step, prefix, *model, **options)

    options = tiled((DECODE if decode else PREFILL) if small else WIDE)
    tiles = requests if decode else tokens // (options["ROWS"] // group_size) + requests
    out = (query.new_empty if decode and tokens == requests else query.new_zeros)(query.shape)
    attention_kernel[tiles, groups](*step, prefix, out, *model, DECODE=decode, **options)
    return out


def attend_in_torch(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    query_bounds: Tensor,
    key_lengths: Tensor,
    block_table: Tensor,
    scale: float,
    look_back: int,
    cap: float | None = None,
) -> Tensor:
    """Requests with equally many queries go through torch's attention as one batch."""
    out, block = query.new_zeros(query.shape), keys.shape[1]
    counts = query_bounds.diff()
    for count in set(counts.tolist()) - {0}:
        chosen = counts == count
        lengths = key_lengths[chosen, None].long()
        token = torch.arange(count, device=query.device)
        key = torch.arange(int(lengths.max()), device=query.device)
        distance = (lengths - count + token)[:, :, None] - key
        # Short requests repeat their last key, since a mask would not hide a stale NaN.
        key = key.minimum(lengths - 1)
        slots = block_table[chosen].gather(1, key // block), key % block
        rows = query_bounds[:-1][chosen, None] + token
        q, k, v = (x.transpose(1, 2) for x in (query[rows], keys[slots], values[slots]))
        seen = ((distance >= 0) & (distance <= look_back))[:, None]
        heads = attend(q, k, v, seen=seen, scale=scale, cap=cap)
        out[rows] = heads.transpose(1, 2)
    return out
