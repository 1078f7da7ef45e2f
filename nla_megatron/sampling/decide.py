"""The last kernel: take the first candidate that top-p keeps, or draw on until one is."""

import triton
import triton.language as tl

from nla_megatron.sampling import record
from nla_megatron.sampling.launch import follow_previous_kernel
from nla_megatron.sampling.measure import best_candidate, entry, load_candidates, sum_groups
from nla_megatron.sampling.propose import argmax, candidate
from nla_megatron.sampling.record import CANDIDATES, as_int32, as_int64
from nla_megatron.sampling.tokens import INF, ahead, read_tile, weigh

ATTEMPTS = tl.constexpr(128)
"""A bound on the work. On any row the chance of needing more candidates is below 1e-50."""


@triton.jit(do_not_specialize=["out"])
def decide_kernel(
    scores: tl.tensor,
    stride: tl.tensor,
    readable: tl.tensor,
    vocab_size: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    PROBS: tl.constexpr,
    JOB_CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LINE: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program a draw. It has nothing to do if the first candidate was accepted at once."""
    JOBS: tl.constexpr = (GROUPS + JOB_CHUNK - 1) // JOB_CHUNK
    header = record.locate(scratch, tl.program_id(0), GROUPS)
    which, jobs = tl.arange(0, CANDIDATES), tl.arange(0, triton.next_power_of_2(JOBS))[:, None]
    follow_previous_kernel(OVERLAP)

    queued = tl.load(as_int32(header + record.QUEUED))
    budget = tl.load(header + record.BUDGET)
    table = record.array(header, record.JOBS, GROUPS) + jobs * CANDIDATES + which[None, :]
    found = tl.load(table, mask=jobs < JOBS)
    tokens, drawn, doubtful = load_candidates(header)
    if queued > 0:
        totals = tl.sum(tl.where(jobs * JOB_CHUNK < queued, found, 0.0), 0)
        kept = (which >= doubtful) | (totals <= budget)
        number = tl.min(tl.where(kept, which, CANDIDATES), 0)
        if number < CANDIDATES:
            token = entry(tokens, number)
        else:
            start = scores + tl.load(as_int64(header + record.SOURCE)) * stride
            token, score = best_candidate(tokens, drawn)
            token = _draw_on(
                (start, readable, vocab_size),
                header,
                token,
                score,
                PROBS,
                GROUP,
                GROUPS,
                LINE,
                CHUNK,
            )
        tl.store(out + tl.program_id(0), token)


@triton.jit
def _draw_on(
    row: tl.tuple,
    header: tl.tensor,
    token: tl.tensor,
    score: tl.tensor,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LINE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Go on from the rejected `token`, each time drawing among those ahead of the last."""
    tops = record.load_array(header, record.MAXIMA, -INF, GROUPS)
    masses = record.load_array(header, record.EXACT, 0.0, GROUPS)
    top, scale = tl.load(header + record.TOP), tl.load(header + record.SCALE)
    budget, stream = tl.load(header + record.BUDGET), tl.load(as_int64(header + record.STREAM))
    number, rejected = tl.full((), CANDIDATES, tl.int32), tl.full((), True, tl.int1)
    while rejected & (number < ATTEMPTS):
        token, score, masses = candidate(
            row, tops, masses, top, scale, score, token, stream, number, PROBS, GROUP
        )
        rejected = tl.sum(masses, 0) > budget
        if rejected:
            queued = tl.sum((masses > 0).to(tl.int32), 0)
            record.enqueue(header, masses > 0, GROUPS)
            mine, start = record.dequeue(header, 0, queued, GROUPS, CHUNK), 0
            while start < queued:
                values, ids = read_tile(row, mine, GROUP, LINE)
                start += CHUNK
                following = record.dequeue(header, start, queued, GROUPS, CHUNK)
                weights = weigh(values, top, scale, PROBS)
                sums = sum_groups(weights, ahead(values, ids, score, token))
                tl.store(record.array(header, record.EXACT, GROUPS) + mine, sums, mine < GROUPS)
                mine = following
            tl.debug_barrier()
            masses = tl.where(masses > 0, record.load_array(header, record.EXACT, 0.0, GROUPS), 0.0)
            rejected = tl.sum(masses, 0) > budget
        number += 1
    if rejected:
        token = argmax(row, tops, GROUP)
    return token
