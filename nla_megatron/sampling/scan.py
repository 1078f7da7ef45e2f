"""The first kernel: the one full read, which leaves a few summaries of each group."""

import triton
import triton.language as tl

from nla_megatron.sampling import record
from nla_megatron.sampling.launch import follow_previous_kernel
from nla_megatron.sampling.settings import COMMON, look_up, scale_for, setting
from nla_megatron.sampling.tokens import INF, read_tile, weigh


@triton.jit(do_not_specialize=COMMON)
def scan_kernel(
    scores: tl.tensor,
    stride: tl.tensor,
    readable: tl.tensor,
    vocab_size: tl.tensor,
    scratch: tl.int64,
    rows: tl.tensor,
    last_row: tl.int64,
    requests: tl.tensor,
    last_request: tl.int64,
    temperature: tl.tensor,
    PROBS: tl.constexpr,
    RUNGS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LINE: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each draw has a program for every `CHUNK` groups."""
    parts = (GROUPS + CHUNK - 1) // CHUNK
    draw, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    header = record.locate(scratch, draw, GROUPS, RUNGS)
    follow_previous_kernel(OVERLAP)

    row = (scores + look_up(rows, draw, last_row) * stride, readable, vocab_size)
    scale = scale_for(setting(temperature, look_up(requests, draw, last_request)))
    mine = part * CHUNK + tl.arange(0, CHUNK)
    summarise(header, mine, read_tile(row, mine, GROUP, LINE), scale, PROBS, RUNGS, GROUPS)
    if part == 0:
        tl.store(header + record.FLOOR, -INF)
        tl.store(record.as_int32(header + record.ARRIVED), 0)


@triton.jit
def summarise(
    header: tl.tensor,
    groups: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    PROBS: tl.constexpr,
    RUNGS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Store each group's maximum, its weight relative to that, and its weight above each rung."""
    top = tl.max(tl.max(values, 0), 1)
    weights = weigh(values, tl.where(top > -INF, top, 0.0)[None, :, None], scale, PROBS)
    sums = tl.sum(tl.sum(weights, 0), 1)
    summaries: tl.tuple = (top, sums)
    for index in tl.static_range(RUNGS):
        level = rung(sums[None, :, None], index, values.shape[0] * values.shape[2])
        weights = tl.where(weights > level, weights, 0.0)
        summaries += (tl.sum(tl.sum(weights, 0), 1),)
    for index in tl.static_range(len(summaries)):
        address = record.array(header, record.MAXIMA + index, GROUPS) + groups
        tl.store(address, summaries[index], mask=groups < GROUPS)


@triton.jit
def load_summaries(header: tl.tensor, RUNGS: tl.constexpr, GROUPS: tl.constexpr) -> tl.tuple:
    """Return the groups' maxima, their sums, and a tuple of their weights above each rung."""
    tops = record.load_array(header, record.MAXIMA, -INF, GROUPS)
    sums = record.load_array(header, record.SUMS, 0.0, GROUPS)
    above: tl.tuple = ()
    for index in tl.static_range(RUNGS):
        above += (record.load_array(header, record.ABOVE + index, 0.0, GROUPS),)
    return tops, sums, above


@triton.jit
def rung(sums: tl.tensor, INDEX: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Return a level in each group: half its mean weight, doubled `INDEX` times.

    On a flat row every group's maximum is ahead of most tokens, and so bounds nothing. The weights
    above a few such levels do.
    """
    return sums * (2.0 ** (INDEX - 1) / GROUP)
