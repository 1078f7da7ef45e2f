"""The kernel that draws candidates, and accepts the first if the summaries show that it is kept."""

import triton
import triton.language as tl

from nla_megatron.sampling import record
from nla_megatron.sampling.launch import follow_previous_kernel, issue_loads
from nla_megatron.sampling.noise import choose
from nla_megatron.sampling.record import as_int32, as_int64
from nla_megatron.sampling.tokens import INF, LAST_ID, ahead, read, weigh


@triton.jit(do_not_specialize=["out"])
def propose_kernel(
    scores: tl.tensor,
    stride: tl.tensor,
    readable: tl.tensor,
    vocab_size: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program a candidate. The first of a draw writes the token, or queues groups to read.

    Its groups serve the others too: they matter only if it is rejected, and then only if they are
    ahead of it.
    """
    draw, number = tl.program_id(0), tl.program_id(1)
    header = record.locate(scratch, draw, GROUPS)
    follow_previous_kernel(OVERLAP)

    tops = record.load_array(header, record.MAXIMA, -INF, GROUPS)
    masses = record.load_array(header, record.SUMS, 0.0, GROUPS)
    row = (scores + tl.load(as_int64(header + record.SOURCE)) * stride, readable, vocab_size)
    stream = tl.load(as_int64(header + record.STREAM))
    scale, budget = tl.load(header + record.SCALE), tl.load(header + record.TOP_P)
    floor = tl.load(header + record.FLOOR)
    issue_loads()

    top = tl.max(tops, 0)
    if (budget > 0) & (top < INF) & (top > (0.0 if PROBS else -INF)):
        if not PROBS:
            masses *= weigh(tops, top, scale, PROBS)
            budget *= tl.sum(masses.to(tl.float64), 0).to(tl.float32)
        token, score, bounds = candidate(
            row, tops, masses, top, scale, floor, LAST_ID, stream, number, PROBS, GROUP
        )
        bound = tl.sum(bounds, 0)
        tl.store(as_int32(header + record.TOKENS) + number, token)
        tl.store(header + record.SCORES + number, score)
        tl.store(header + record.BOUNDS + number, bound)
        if number == 0:
            tl.store(out + draw, token)
            if bound > budget:
                tl.store(header + record.TOP, top)
                tl.store(header + record.BUDGET, budget)
                _post_jobs(scratch, draw, bounds > 0, GROUPS, CHUNK)
    elif number == 0:
        tl.store(out + draw, argmax(row, tops, GROUP))


@triton.jit
def candidate(
    row: tl.tuple,
    tops: tl.tensor,
    masses: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    limit_score: tl.tensor,
    limit_token: tl.tensor,
    stream: tl.tensor,
    number: tl.tensor,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Draw among the tokens ahead of a limit, whose weight in each group is `masses`.

    Return the token, its score, and an upper bound on each group's weight ahead of it.
    """
    group = choose(masses, stream, 2 * number)
    ids = group * GROUP + tl.arange(0, GROUP)
    values = read(row, ids)
    in_play = ahead(values, ids, limit_score, limit_token)
    weights = tl.where(in_play, weigh(values, top, scale, PROBS), 0.0)
    token = group * GROUP + choose(weights, stream, 2 * number + 1)
    score = read(row, token)

    # Its own group is at hand. Another counts in full if even one of its tokens is ahead.
    own = tl.sum(tl.where(ahead(values, ids, score, token), weights, 0.0), 0)
    every = tl.arange(0, tops.shape[0])
    bounds = tl.where(ahead(tops, every, score, group), masses, 0.0)
    return token, score, tl.where(every == group, own, bounds)


@triton.jit
def argmax(row: tl.tuple, tops: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    first = tl.argmax(tops, 0) * GROUP
    return first + tl.argmax(read(row, first + tl.arange(0, GROUP)), 0)


@triton.jit
def _post_jobs(
    scratch: tl.tensor,
    draw: tl.tensor,
    needed: tl.tensor,
    GROUPS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Queue the `needed` groups, and list a job for each chunk. No result depends on job order."""
    CHUNKS: tl.constexpr = (GROUPS + CHUNK - 1) // CHUNK
    header = record.locate(scratch, draw, GROUPS)
    queued = tl.sum(needed.to(tl.int32), 0)
    count = tl.cdiv(queued, CHUNK)
    first = tl.atomic_add(as_int32(scratch + record.JOB_COUNT), count, sem="relaxed")
    tl.store(as_int32(header + record.QUEUED), queued)
    record.enqueue(header, needed, GROUPS)
    every, chunks = tl.arange(0, needed.shape[0]), tl.arange(0, triton.next_power_of_2(CHUNKS))
    tl.store(record.array(header, record.EXACT, GROUPS) + every, 0.0, mask=every < GROUPS)
    slots = record.job_slot(scratch, first + chunks, GROUPS, CHUNKS)
    tl.store(slots, draw * CHUNKS + chunks, mask=chunks < count)
