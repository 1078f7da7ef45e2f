"""The last kernel: draw a candidate, and accept it if the mass ahead of it is within top-p."""

import triton
import triton.language as tl

from nla_megatron.sampling import record
from nla_megatron.sampling.launch import follow_previous_kernel
from nla_megatron.sampling.noise import race
from nla_megatron.sampling.tokens import INF, LAST_ID, ahead, read, read_tile, weigh

ROUNDS = tl.constexpr(128)
"""A bound on the work. On any row the chance of needing more rounds is below 1e-50."""

_UNDECIDED = tl.constexpr(-1)
_HANDED_OVER = tl.constexpr(-2)


@triton.jit(do_not_specialize=["out"])
def draw_kernel(
    scores: tl.tensor,
    stride: tl.tensor,
    readable: tl.tensor,
    vocab_size: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LINE: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each draw has a team of programs, which all draw the same candidates.

    They share the first read that the summaries cannot spare, and the last to finish goes on
    alone. No program waits for another, and the token does not depend on the team's size.
    """
    draw, member, team = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    header, maxima, sums, queue, exact = record.locate(scratch, draw, GROUPS)
    every, lanes = tl.arange(0, triton.next_power_of_2(GROUPS)), tl.arange(0, GROUP)
    follow_previous_kernel(OVERLAP)

    tops = tl.load(maxima + every, mask=every < GROUPS, other=-INF)
    masses = tl.load(sums + every, mask=every < GROUPS, other=0.0)
    stream = tl.load(record.as_int64(header + record.STREAM))
    row = (scores + tl.load(record.as_int64(header + record.SOURCE)) * stride, readable, vocab_size)
    scale, budget = tl.load(header + record.SCALE), tl.load(header + record.TOP_P)
    # Only tokens ahead of this one are in play: at first all that top-k kept.
    score, candidate = tl.load(header + record.FLOOR), tl.full((), LAST_ID, tl.int32)

    top = tl.max(tops, 0)
    random = (budget > 0) & (top < INF) & (top > (0.0 if PROBS else -INF))
    if not PROBS:
        masses *= weigh(tops, top, scale, PROBS)
        budget *= tl.sum(masses, 0)

    token = tl.full((), _UNDECIDED, tl.int32)
    attempt = 0
    while random & (token == _UNDECIDED) & (attempt < ROUNDS):
        used = attempt * (GROUPS + GROUP)
        group = tl.argmax(race(masses, stream, used + every), 0)
        ids = group * GROUP + lanes
        values = read(row, ids)
        weights = tl.where(
            ahead(values, ids, score, candidate), weigh(values, top, scale, PROBS), 0
        )
        candidate = group * GROUP + tl.argmax(race(weights, stream, used + GROUPS + lanes), 0)
        score = read(row, candidate)

        # Its own group's mass ahead is exact. Another's is at most that group's whole mass.
        own = tl.sum(tl.where(ahead(values, ids, score, candidate), weights, 0.0), 0)
        rivals = ahead(tops, every, score, group) & (every != group) & (masses > 0)
        masses = tl.where(every == group, own, tl.where(rivals, masses, 0.0))
        if tl.sum(masses, 0) <= budget:
            token = candidate
        else:
            length = tl.sum(rivals.to(tl.int32), 0)
            if length > 0:
                team = tl.minimum(team, tl.cdiv(length, CHUNK))
                last = member < team
                if last:
                    record.enqueue(queue, rivals, every)
                    start = member * CHUNK
                    while start < length:
                        mine = record.dequeue(queue, start, length, GROUPS, CHUNK)
                        theirs, their_ids = read_tile(row, mine, GROUP, LINE)
                        found = weigh(theirs, top, scale, PROBS)
                        found = tl.where(ahead(theirs, their_ids, score, candidate), found, 0.0)
                        tl.store(exact + mine, tl.sum(tl.sum(found, 0), 1), mask=mine < GROUPS)
                        start += team * CHUNK
                    last = _arrive(record.as_int32(header + record.ARRIVALS), team)
                if last:
                    refined = tl.load(exact + every, mask=rivals, cache_modifier=".cg")
                    masses = tl.where(rivals, refined, masses)
                    token = tl.where(tl.sum(masses, 0) <= budget, candidate, token)
                else:
                    token = tl.full((), _HANDED_OVER, tl.int32)
                team, member = tl.full((), 1, tl.int32), tl.zeros_like(member)
        attempt += 1

    if token == _UNDECIDED:
        first = tl.argmax(tops, 0) * GROUP
        token = first + tl.argmax(read(row, first + lanes), 0)
    tl.store(out + draw, token, mask=token != _HANDED_OVER)


@triton.jit
def _arrive(arrivals: tl.tensor, team: tl.tensor) -> tl.tensor:
    """Publish this program's stores, and say whether the rest of its team already has."""
    tl.debug_barrier()
    last = team == 1
    if not last:
        last = tl.atomic_add(arrivals, 1, sem="acq_rel") == team - 1
    return last
