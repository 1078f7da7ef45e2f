"""The kernel for top-k: find the k-th largest logit, and drop all below it from the summaries."""

import triton
import triton.language as tl

from nla_megatron.sampling import record
from nla_megatron.sampling.launch import follow_previous_kernel
from nla_megatron.sampling.scan import summarise
from nla_megatron.sampling.settings import COMMON, look_up, scale_for, setting
from nla_megatron.sampling.tokens import INF, from_rank, read_tile, to_rank

_HALF_SPARE = tl.constexpr(13)  # low bits that are 0 in both bf16 and fp16 values
_HALF_MASK = tl.constexpr(2**13 - 1)


@triton.jit(do_not_specialize=[*COMMON, "top_k"])
def top_k_kernel(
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
    top_k: tl.tensor,
    SPARE: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LINE: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program a draw. Both searches halve a range of integers, so take 32 steps at most."""
    draw, every = tl.program_id(0), tl.arange(0, triton.next_power_of_2(GROUPS))
    header = record.locate(scratch, draw, GROUPS, 0)
    sums = record.array(header, record.SUMS, GROUPS)
    row = (scores + look_up(rows, draw, last_row) * stride, readable, vocab_size)
    request = look_up(requests, draw, last_request)
    heat, k = setting(temperature, request), setting(top_k, request)
    follow_previous_kernel(OVERLAP)

    tops = record.load_array(header, record.MAXIMA, -INF, GROUPS)
    if (heat > 0) & (k > 1) & (k < vocab_size):
        # A score that k group maxima reach is reached by k tokens, so no other group matters.
        COARSE: tl.constexpr = SPARE if SPARE else _HALF_SPARE
        top = tl.max(tops, 0)
        low, high = to_rank(tl.full((), -INF, tl.float32), COARSE), to_rank(top, COARSE)
        while low < high:
            middle = _middle(low, high)
            reached = tl.sum((tops >= from_rank(middle, COARSE)).to(tl.int32), 0)
            low, high = _halve(low, middle, high, reached, k)
        chosen = (tops >= from_rank(low, COARSE)) & (tops > -INF)
        length = tl.sum(chosen.to(tl.int32), 0)
        record.enqueue(header, chosen, GROUPS)
        tl.store(sums + every, 0.0, mask=~chosen & (every < GROUPS))

        # For the usual k these are all the groups, and the search never leaves the registers.
        first = record.dequeue(header, 0, length, GROUPS, CHUNK)
        held = read_tile(row, first, GROUP, LINE)
        # A tie takes a step for each bit, and fp32 logits are often 16-bit ones, widened.
        low_bits = tl.max(held.to(tl.int32, bitcast=True) & _HALF_MASK)
        spare = tl.where((low_bits == 0) & (length <= CHUNK), COARSE, SPARE)
        low, high = low << (COARSE - spare), to_rank(top, spare)
        while low < high:
            middle = _middle(low, high)
            threshold = from_rank(middle, spare)
            counts = tl.sum((held >= threshold).to(tl.int32), 0)
            start = CHUNK
            while start < length:
                more = record.dequeue(header, start, length, GROUPS, CHUNK)
                counts += tl.sum((read_tile(row, more, GROUP, LINE) >= threshold).to(tl.int32), 0)
                start += CHUNK
            low, high = _halve(low, middle, high, tl.sum(counts), k)

        floor = from_rank(low, spare)
        tl.store(header + record.FLOOR, floor)
        start = 0
        while start < length:
            mine = record.dequeue(header, start, length, GROUPS, CHUNK)
            values = read_tile(row, mine, GROUP, LINE)
            values = tl.where(values >= floor, values, -INF)
            summarise(header, mine, values, scale_for(heat), False, 0, GROUPS)
            start += CHUNK


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The mean, rounded up, without overflow."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def _halve(
    low: tl.tensor, middle: tl.tensor, high: tl.tensor, reached: tl.tensor, k: tl.tensor
) -> tl.tuple:
    """Keep the half with the k-th value. A threshold that exactly k reach ends the search."""
    high = tl.where(reached > k, high, tl.where(reached == k, middle, middle - 1))
    return tl.where(reached >= k, middle, low), high
