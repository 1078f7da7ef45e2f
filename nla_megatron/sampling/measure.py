"""The kernel that reads the queued groups again, for the exact weight ahead of each candidate."""

import triton
import triton.language as tl

from nla_megatron.sampling import record
from nla_megatron.sampling.launch import follow_previous_kernel, issue_loads
from nla_megatron.sampling.record import CANDIDATES, as_int32, as_int64
from nla_megatron.sampling.tokens import INF, LAST_ID, ahead, read_tile, weigh


@triton.jit
def measure_kernel(
    scores: tl.tensor,
    stride: tl.tensor,
    readable: tl.tensor,
    vocab_size: tl.tensor,
    scratch: tl.tensor,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LINE: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The programs share the whole batch's jobs, so a row with much to read holds nothing up."""
    CHUNKS: tl.constexpr = (GROUPS + CHUNK - 1) // CHUNK
    index = tl.program_id(0)
    follow_previous_kernel(OVERLAP)

    job = tl.load(record.job_slot(scratch, index, GROUPS, CHUNKS))
    job_count = tl.load(as_int32(scratch + record.JOB_COUNT))
    issue_loads()
    while index < job_count:
        header, chunk = record.locate(scratch, job // CHUNKS, GROUPS), job % CHUNKS
        row = (scores + tl.load(as_int64(header + record.SOURCE)) * stride, readable, vocab_size)
        top, scale = tl.load(header + record.TOP), tl.load(header + record.SCALE)
        queued = tl.load(as_int32(header + record.QUEUED))
        mine = record.dequeue(header, chunk * CHUNK, queued, GROUPS, CHUNK)
        index += tl.num_programs(0)
        job = tl.load(record.job_slot(scratch, index, GROUPS, CHUNKS), mask=index < job_count)
        tokens, drawn, doubtful = load_candidates(header)
        values, ids = read_tile(row, mine, GROUP, LINE)

        weights = weigh(values, top, scale, PROBS)
        best, _ = best_candidate(tokens, drawn)
        found = record.array(header, record.JOBS, GROUPS) + chunk * CANDIDATES
        number, leader, lead = 0, LAST_ID, -INF
        while number < doubtful:
            token, score = entry(tokens, number), entry(drawn, number)
            # A candidate counts only if the earlier ones are rejected, as is all behind them.
            total = INF
            if ahead(score, token, lead, leader):
                sums = sum_groups(weights, ahead(values, ids, score, token))
                leader, lead, total = token, score, tl.sum(sums, 0)
                if (doubtful == CANDIDATES) & (token == best):
                    exact = record.array(header, record.EXACT, GROUPS)
                    tl.store(exact + mine, sums, mask=mine < GROUPS)
            tl.store(found + number, total)
            number += 1


@triton.jit
def load_candidates(header: tl.tensor) -> tl.tuple:
    """Return their tokens, their scores, and how many come before one known to be kept."""
    which = tl.arange(0, CANDIDATES)
    tokens = tl.load(as_int32(header + record.TOKENS) + which)
    drawn = tl.load(header + record.SCORES + which)
    kept = tl.load(header + record.BOUNDS + which) <= tl.load(header + record.BUDGET)
    issue_loads()
    return tokens, drawn, tl.min(tl.where(kept, which, CANDIDATES), 0)


@triton.jit
def best_candidate(tokens: tl.tensor, drawn: tl.tensor) -> tl.tuple:
    """Return the token and score of the one that is ahead of the others."""
    score = tl.max(drawn, 0)
    return tl.min(tl.where(drawn == score, tokens, LAST_ID), 0), score


@triton.jit
def sum_groups(weights: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tl.where(mask, weights, 0.0), 0), 1)


@triton.jit
def entry(vector: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0), 0)
