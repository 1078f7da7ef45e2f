"""Causal attention over a paged K/V cache: one Triton kernel, and its plain-torch twin for CPU.

Shapes: t tokens, r requests, h query heads, g K/V heads, d channels of a head, p tokens of a block.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nla_megatron.kernels.dense_attention import attend

_NO_WINDOW = 2**30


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


@triton.jit(do_not_specialize=["requests"])
def _attention_kernel(  # type: ignore[no-untyped-def]
    query,
    keys,
    values,
    out,
    query_bounds,
    key_lengths,
    block_table,
    requests,
    scale_log2,
    look_back,
    token_stride,
    head_stride,
    table_stride,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DECODE: tl.constexpr,
    CAP: tl.constexpr,
):
    """One program takes a few tokens of one request, with all heads that share one K/V head."""
    TOKENS: tl.constexpr = ROWS // GROUP_SIZE
    tile, group = tl.program_id(0), tl.program_id(1)
    request = tile
    if not DECODE:
        # Request i's tiles start at query_bounds[i] // TOKENS + i. The grid then depends on the
        # step's shape alone, as a CUDA graph needs, and has at most one idle tile a request.
        request, past = 0, requests
        while past - request > 1:
            middle = (request + past) // 2
            reached = tl.load(query_bounds + middle) // TOKENS + middle <= tile
            request = tl.where(reached, middle, request)
            past = tl.where(reached, past, middle)
    start = tl.load(query_bounds + request)
    count = tl.load(query_bounds + request + 1) - start
    first = 0 if DECODE else (tile - request - start // TOKENS) * TOKENS
    if not DECODE and first >= count:
        return

    row, channel = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    last = tl.minimum(first + TOKENS, count) - 1
    token = first + row // GROUP_SIZE
    head = group * GROUP_SIZE + row % GROUP_SIZE
    in_head = channel[None, :] < DIM
    live = (token <= last)[:, None] & in_head
    index = ((request if DECODE else start) + token).to(tl.int64)
    source = index * token_stride + head * head_stride
    q = tl.load(query + source[:, None] + channel[None, :], mask=live, other=0.0)

    cached = tl.load(key_lengths + request) - count
    end = tl.where(count > 0, cached + last + 1, 0)
    top = tl.full([ROWS], -1e30, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for begin in range(tl.maximum(cached + first - look_back, 0), end, KEYS):
        key = begin + tl.arange(0, KEYS)
        block = tl.load(block_table + request * table_stride + key // BLOCK, key < end, other=0)
        slot = ((block.to(tl.int64) * BLOCK + key % BLOCK) * GROUPS + group) * DIM
        # Masked, because the rest of a block holds whatever an earlier request left there.
        written = (key < end)[:, None] & in_head
        k = tl.load(keys + slot[:, None] + channel[None, :], mask=written, other=0.0)
        v = tl.load(values + slot[:, None] + channel[None, :], mask=written, other=0.0)

        distance = (cached + token)[:, None] - key[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale_log2
        if CAP > 0:  # in base 2, like the scores. tanh(x) is 2 sigmoid(2x) - 1.
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        scores = tl.where((distance >= 0) & (distance <= look_back), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        top = new_top

    if DECODE:  # a place that no request holds gets its zeros here
        live = (token == 0)[:, None] & in_head
    target = (index * (GROUPS * GROUP_SIZE) + head) * DIM
    result = total / tl.maximum(mass, 1e-30)[:, None]
    tl.store(out + target[:, None] + channel[None, :], result.to(q.dtype), mask=live)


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
    rows = max(64 if small and not decode else 16, triton.next_power_of_2(group_size))
    tiles = requests if decode else tokens // (rows // group_size) + requests
    out = (query.new_empty if decode and tokens == requests else query.new_zeros)(query.shape)
    _attention_kernel[tiles, groups](
        *(query, keys, values, out, query_bounds, key_lengths, block_table),
        *(requests, scale / math.log(2), look_back, *query.stride()[:2], block_table.stride(0)),
        GROUPS=groups,
        GROUP_SIZE=group_size,
        DIM=dim,
        PADDED_DIM=max(16, triton.next_power_of_2(dim)),
        BLOCK=block,
        ROWS=rows,
        KEYS=64 if small and decode else 32,
        DECODE=decode,
        CAP=(cap or 0) / math.log(2),
        num_warps=4,
        num_stages=2,
    )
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
