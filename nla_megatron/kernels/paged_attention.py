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
_TILES = {"prompts": (64, 32, 4), "shared": (64, 64, 4), "decode": (16, 64, 4), "wide": (16, 32, 4)}
"""A program's rows of queries, the keys that it reads at once, and its warps."""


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
    shared: Tensor | None = None,
) -> Tensor:
    """Attend from `query` `[t, h, d]` to the cache `[blocks, p, g, d]`, and return `[t, h, d]`.

    Request `i` owns queries `query_bounds[i]` up to `query_bounds[i + 1]`, which are the last of
    its `key_lengths[i]` positions. Each sees itself and `look_back` positions before it, or all of
    them if that is negative. Queries that no request owns give zeros. A `cap` squashes the scores.

    Where each request has one query, `shared` `[1]` may count the first positions, which all have
    in the first request's blocks. They are then read once for several requests.
    """
    arguments = (query, keys, values, query_bounds, key_lengths, block_table)
    look_back = _NO_WINDOW if look_back < 0 else look_back
    if query.is_cuda:
        decode = longest_query == 1
        return attend_in_triton(*arguments, scale, look_back, cap, decode=decode, shared=shared)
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
    shared,
    log_masses,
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
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PASS: tl.constexpr,
):
    """One program takes a few tokens, with all heads that share one K/V head.

    In a pass over `prompts` they are one request's. To `decode`, it takes one request's only token.
    Before that, a pass may read the `shared` positions for the tokens of several.
    """
    TOKENS: tl.constexpr = ROWS // GROUP_SIZE
    tile, group = tl.program_id(0), tl.program_id(1)
    if PASS == "prompts":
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
        first = (tile - request - start // TOKENS) * TOKENS
        if first >= count:
            return
    elif PASS == "decode":
        request, start, first = tile, tile, 0
        count = tl.load(query_bounds + tile + 1) - tl.load(query_bounds + tile)
    else:
        request, start, first, count = 0, 0, tile * TOKENS, requests

    row, channel = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    last = tl.minimum(first + TOKENS, count) - 1
    token = first + row // GROUP_SIZE
    head = group * GROUP_SIZE + row % GROUP_SIZE
    live = (token <= last)[:, None] & (channel < DIM)
    index = (start + token).to(tl.int64)
    source, target = index * token_stride + head * head_stride, index * GROUPS * GROUP_SIZE + head
    q = tl.load(query + source[:, None] + channel, mask=live, other=0.0)
    out += target[:, None] * DIM + channel

    top = tl.full([ROWS], -1e30, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    if PASS == "shared":
        begin, end = 0, tl.load(shared)
        position = tl.zeros_like(token) + end - 1
    else:
        cached = tl.load(key_lengths + request) - count
        position, end = cached + token, tl.where(count > 0, cached + last + 1, 0)
        begin = tl.maximum(cached + first - look_back, 0)
        if shared is not None:
            begin, mass = tl.load(shared), mass + 1
            top = tl.load(log_masses + target, token <= last, other=0.0)
            total = tl.load(out, live, other=0.0).to(tl.float32)
    for from_key in range(begin, end, KEYS):
        key = from_key + tl.arange(0, KEYS)
        block = tl.load(block_table + request * table_stride + key // BLOCK, key < end, other=0)
        slot = ((block.to(tl.int64) * BLOCK + key % BLOCK) * GROUPS + group) * DIM
        # Masked, because the rest of a block holds whatever an earlier request left there.
        written = (key < end)[:, None] & (channel < DIM)
        k = tl.load(keys + slot[:, None] + channel, mask=written, other=0.0)
        v = tl.load(values + slot[:, None] + channel, mask=written, other=0.0)

        distance = position[:, None] - key[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale_log2
        if CAP > 0:  # in base 2, like the scores. tanh(x) is 2 sigmoid(2x) - 1.
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        scores = tl.where((distance >= 0) & (distance <= look_back), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        top = new_top

    mass = tl.maximum(mass, 1e-30)
    if PASS == "shared":
        tl.store(log_masses + target, top + tl.log2(mass), token <= last)
    elif PASS == "decode":  # a place that no request holds gets its zeros here
        live = (token == 0)[:, None] & (channel < DIM)
    tl.store(out, (total / mass[:, None]).to(q.dtype), mask=live)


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
    shared: Tensor | None = None,
) -> Tensor:
    assert keys.is_contiguous() and values.is_contiguous()
    assert query.stride(2) == block_table.stride(1) == 1
    (tokens, heads, dim), (_, block, groups, _) = query.shape, keys.shape
    requests, group_size = len(key_lengths), heads // groups
    decode &= tokens >= requests
    out = (query.new_empty if decode and tokens == requests else query.new_zeros)(query.shape)
    if not decode or look_back < _NO_WINDOW:
        shared = None
    log_masses = None if shared is None else query.new_empty(tokens, heads, dtype=torch.float32)

    for name in ["shared"] * (shared is not None) + ["decode" if decode else "prompts"]:
        rows, keys_at_once, warps = _TILES[name if dim * query.element_size() <= 256 else "wide"]
        rows = max(rows, triton.next_power_of_2(group_size))
        tiles = {
            "shared": triton.cdiv(requests, rows // group_size),
            "decode": requests,
            "prompts": tokens // (rows // group_size) + requests,
        }
        _attention_kernel[tiles[name], groups](
            *(query, keys, values, out, query_bounds, key_lengths, block_table, shared, log_masses),
            *(requests, scale / math.log(2), look_back, *query.stride()[:2], block_table.stride(0)),
            *(groups, group_size, dim, max(16, triton.next_power_of_2(dim)), block),
            *((cap or 0) / math.log(2), rows, keys_at_once, name),
            num_warps=warps,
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
