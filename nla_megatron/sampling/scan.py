"""The first kernel: the one full read, which leaves the maximum and the sum of each group."""

import triton
import triton.language as tl

from nla_megatron.sampling import record
from nla_megatron.sampling.launch import follow_previous_kernel
from nla_megatron.sampling.noise import split_mix, torch_random
from nla_megatron.sampling.tokens import INF, LOG2_E, read_tile, weigh

_SETTINGS = ("temperature", "top_k", "top_p", "rows", "requests", "seeds", "positions", "entropy")


@triton.jit(do_not_specialize=[*_SETTINGS, "last_row", "last_request", "seed", "offset"])
def scan_kernel(
    scores: tl.tensor,
    stride: tl.tensor,
    readable: tl.tensor,
    vocab_size: tl.tensor,
    scratch: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    rows: tl.tensor,
    requests: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    entropy: tl.tensor,
    last_row: tl.int64,
    last_request: tl.int64,
    seed: tl.int64,
    offset: tl.int64,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LINE: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each draw has a program for every `CHUNK` groups, and one more that writes its header."""
    parts = (GROUPS + CHUNK - 1) // CHUNK + 1
    draw, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    header = record.locate(scratch, draw, GROUPS)
    follow_previous_kernel(OVERLAP)

    source = _look_up(rows, draw, last_row)
    request = _look_up(requests, draw, last_request)
    heat = _setting(temperature, request)
    # The bounds keep 0 × inf out of the weights.
    scale = LOG2_E / tl.minimum(tl.where(heat > 1e-30, heat, 1e-30), 1e30)
    if part > 0:
        mine = (part - 1) * CHUNK + tl.arange(0, CHUNK)
        values, _ = read_tile((scores + source * stride, readable, vocab_size), mine, GROUP, LINE)
        summarise(header, mine, values, scale, PROBS, GROUPS)
    else:
        k, p = _setting(top_k, request), _setting(top_p, request)
        greedy = (p <= 0) if PROBS else (~(heat > 0) | (k == 1))
        p = tl.where(greedy, 0.0, tl.where((p > 0) & (p < 1), p, INF))
        k = tl.where(greedy | (k < 0) | (k >= vocab_size), 0, k)
        if entropy is None:
            stream = split_mix(torch_random(seed, offset), draw)
        else:
            stream = split_mix(tl.load(entropy), draw)
        if seeds is not None:
            own_seed, position = tl.load(seeds + request), tl.load(positions + request)
            own_stream = split_mix(split_mix(own_seed, tl.zeros_like(draw)), position)
            stream = tl.where(own_seed >= 0, own_stream, stream)
        tl.store(record.as_int64(header + record.STREAM), stream.to(tl.int64))
        tl.store(record.as_int64(header + record.SOURCE), source)
        tl.store(header + record.SCALE, scale)
        tl.store(header + record.TOP_P, p)
        tl.store(record.as_int32(header + record.TOP_K), k.to(tl.int32))
        tl.store(header + record.FLOOR, -INF)
        tl.store(record.as_int32(header + record.QUEUED), 0)
        tl.store(record.as_int32(header + record.JOB_COUNT), 0)


@triton.jit
def summarise(
    header: tl.tensor,
    groups: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    PROBS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Store the maximum of each group of a tile, and its weight relative to that maximum."""
    top = tl.max(tl.max(values, 0), 1)
    weights = weigh(values, tl.where(top > -INF, top, 0.0)[None, :, None], scale, PROBS)
    sums = tl.sum(tl.sum(weights, 0), 1)
    tl.store(record.array(header, record.MAXIMA, GROUPS) + groups, top, mask=groups < GROUPS)
    tl.store(record.array(header, record.SUMS, GROUPS) + groups, sums, mask=groups < GROUPS)


@triton.jit
def _look_up(table: tl.tensor, draw: tl.tensor, last: tl.tensor) -> tl.tensor:
    index = draw.to(tl.int64)
    if table is not None:
        index = tl.minimum(tl.maximum(tl.load(table + draw).to(tl.int64), 0), last)
    return index


@triton.jit
def _setting(value: tl.tensor, request: tl.tensor) -> tl.tensor:
    """Return a parameter that came as a number, or as the address of one for each request."""
    value += tl.zeros((), tl.int32)  # the interpreter passes a float as Python's own
    if value.dtype.is_ptr():
        value = tl.load(value + request)
    return value
