"""The Triton kernels of `paged_attention`, whose shapes they use.

A program's rows are some queries, each with all heads that share one K/V head. Its state is their
running softmax: the `top` score, the `mass` below it, and the weighted `total` of the values.
"""

import triton
import triton.language as tl

_INF = tl.constexpr(float("inf"))
_COMPARED_BLOCKS = tl.constexpr(64)


@triton.jit
def _empty_state(ROWS: tl.constexpr, DIM: tl.constexpr):  # type: ignore[no-untyped-def]
    total = tl.zeros([ROWS, _padded(DIM)], tl.float32)
    return tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32), total


@triton.constexpr_function
def _padded(dim):  # type: ignore[no-untyped-def]
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    state,
    q,
    position,
    cache,
    blocks,
    begin,
    end,
    scoring,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
):
    """Add the keys from `begin` to `end` of one request's `blocks` to the state of the rows `q`."""
    top, mass, total = state
    keys, values = cache
    scale_log2, look_back = scoring
    channel = tl.arange(0, _padded(DIM))[None, :]
    for first in range(begin, end, KEYS):
        key = first + tl.arange(0, KEYS)
        block = tl.load(blocks + key // BLOCK, key < end, other=0)
        slot = ((block.to(tl.int64) * BLOCK + key % BLOCK) * GROUPS + tl.program_id(1)) * DIM
        # Masked, because the rest of a block holds whatever an earlier request left there.
        written = (key < end)[:, None] & (channel < DIM)
        k = tl.load(keys + slot[:, None] + channel, mask=written, other=0.0)
        v = tl.load(values + slot[:, None] + channel, mask=written, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale_log2
        if CAP > 0:  # in base 2, like the scores. tanh(x) is 2 sigmoid(2x) - 1.
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        distance = position[:, None] - key[None, :]
        seen = (distance >= 0) & (distance <= look_back) & (key < end)[None, :]
        scores = tl.where(seen, scores, -_INF)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        top = new_top
    return top, mass, total


@triton.jit(do_not_specialize=["requests"])
def prefix_kernel(  # type: ignore[no-untyped-def]
    query,
    cache,
    query_bounds,
    key_lengths,
    block_table,
    requests,
    scoring,
    strides,
    prefix,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Read the blocks that some decoding requests all begin with, once for all of them.

    It leaves in `prefix` how many keys those are, and the state from which each request goes on.
    """
    TILE: tl.constexpr = ROWS // GROUP_SIZE
    token_stride, head_stride, table_stride = strides
    first, row = tl.program_id(0) * TILE, tl.arange(0, ROWS)
    request = tl.minimum(first + row // GROUP_SIZE, requests - 1)
    token = tl.load(query_bounds + request)
    is_ours = (row < TILE * GROUP_SIZE) & (first + row // GROUP_SIZE < requests)
    is_live = is_ours & (tl.load(query_bounds + request + 1) > token)
    length = tl.load(key_lengths + request, is_live, other=0)

    whole = tl.min(tl.where(is_live, length, tl.max(length))) // BLOCK
    column, blocks = tl.arange(0, _COMPARED_BLOCKS)[None, :], block_table + first * table_stride
    theirs = tl.load(block_table + request[:, None] * table_stride + column, column < whole)
    differs = is_live[:, None] & (theirs != tl.load(blocks + column, column < whole))
    shared = tl.min(tl.where(differs | (column >= whole), column, _COMPARED_BLOCKS)) * BLOCK

    head, channel = tl.program_id(1) * GROUP_SIZE + row % GROUP_SIZE, tl.arange(0, _padded(DIM))
    live = is_live[:, None] & (channel < DIM)[None, :]
    source = token.to(tl.int64) * token_stride + head * head_stride
    q = tl.load(query + source[:, None] + channel[None, :], mask=live, other=0.0)
    top, mass, total = _attend(
        _empty_state(ROWS, DIM), q, length - 1, cache, blocks, 0, shared, scoring,
        GROUPS, DIM, BLOCK, KEYS, CAP,
    )  # fmt: skip

    lengths, tops, masses, totals = prefix
    place = request * (GROUPS * GROUP_SIZE) + head
    tl.store(lengths + request, shared, is_ours)
    tl.store(tops + place, top, is_live)
    tl.store(masses + place, mass, is_live)
    tl.store(totals + place[:, None] * DIM + channel[None, :], total, live)


@triton.jit(do_not_specialize=["requests"])
def attention_kernel(  # type: ignore[no-untyped-def]
    query,
    cache,
    query_bounds,
    key_lengths,
    block_table,
    requests,
    scoring,
    strides,
    prefix,
    out,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DECODE: tl.constexpr,
):
    """One program takes a few tokens of one request."""
    TOKENS: tl.constexpr = ROWS // GROUP_SIZE
    token_stride, head_stride, table_stride = strides
    tile = tl.program_id(0)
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

    row, channel = tl.arange(0, ROWS), tl.arange(0, _padded(DIM))[None, :]
    last = tl.minimum(first + TOKENS, count) - 1
    token, head = first + row // GROUP_SIZE, tl.program_id(1) * GROUP_SIZE + row % GROUP_SIZE
    live = (token <= last)[:, None] & (channel < DIM)
    index = ((request if DECODE else start) + token).to(tl.int64)
    source = index * token_stride + head * head_stride
    q = tl.load(query + source[:, None] + channel, mask=live, other=0.0)

    cached, place = tl.load(key_lengths + request) - count, index * (GROUPS * GROUP_SIZE) + head
    begin = tl.maximum(cached + first - scoring[1], 0)
    top, mass, total = _empty_state(ROWS, DIM)
    if prefix is not None:
        lengths, tops, masses, totals = prefix
        begin = tl.maximum(begin, tl.load(lengths + request))
        top = tl.load(tops + place, token <= last, other=-1e30)
        mass = tl.load(masses + place, token <= last, other=0.0)
        total = tl.load(totals + place[:, None] * DIM + channel, live, other=0.0)
    _, mass, total = _attend(
        (top, mass, total), q, cached + token, cache, block_table + request * table_stride,
        begin, tl.where(count > 0, cached + last + 1, 0), scoring, GROUPS, DIM, BLOCK, KEYS, CAP,
    )  # fmt: skip

    if DECODE:  # a place that no request holds gets its zeros here
        live = (token == 0)[:, None] & (channel < DIM)
    result = total / tl.maximum(mass, 1e-30)[:, None]
    tl.store(out + place[:, None] * DIM + channel, result.to(q.dtype), mask=live)
