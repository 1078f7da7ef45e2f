"""The last kernel: draw candidates until top-p keeps one."""

import triton
import triton.language as tl

from nla_megatron.sampling import record
from nla_megatron.sampling.launch import follow_previous_kernel, issue_loads
from nla_megatron.sampling.measure import last_to_arrive, measure, verdict
from nla_megatron.sampling.propose import choose_groups, choose_tokens, draw_luck
from nla_megatron.sampling.record import LEADERS
from nla_megatron.sampling.scan import load_summaries
from nla_megatron.sampling.screen import screen
from nla_megatron.sampling.settings import (
    COMMON,
    look_up,
    scale_for,
    setting,
    share_kept,
    stream_for,
)
from nla_megatron.sampling.tokens import INF, LAST_ID, ahead, read, weigh

ROUNDS = tl.constexpr(128)
"""A bound on the work. On any row the chance of needing more is below 1e-50."""

_OWN = ("top_k", "top_p", "seeds", "positions", "entropy", "seed", "offset", "out")


@triton.jit(do_not_specialize=[*COMMON, *_OWN])
def settle_kernel(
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
    top_p: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    entropy: tl.tensor,
    seed: tl.uint64,
    offset: tl.uint64,
    out: tl.tensor,
    PROBS: tl.constexpr,
    RUNGS: tl.constexpr,
    RAGGED: tl.constexpr,
    CANDIDATES: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LINE: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A draw has a team of programs, which all draw the same candidates and so need not talk.

    If the summaries leave a doubt they share a second read, and the last to finish goes on alone.
    """
    draw, member, team = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    header = record.locate(scratch, draw, GROUPS, RUNGS)
    row = (scores + look_up(rows, draw, last_row) * stride, readable, vocab_size)
    request = look_up(requests, draw, last_request)
    heat = setting(temperature, request)
    scale = scale_for(heat)
    share = share_kept(heat, setting(top_k, request), setting(top_p, request), PROBS)
    stream = stream_for(draw, request, seeds, positions, entropy, seed, offset)

    # After a round that kept none: its best candidate, and each group's weight ahead of that.
    every = tl.arange(0, triton.next_power_of_2(GROUPS))
    limit_token, limit_score, left = LAST_ID, -INF, tl.zeros(every.shape, tl.float32)
    token, rounds = tl.full((), -1, tl.int32), tl.zeros((), tl.int32)
    luck = draw_luck(stream, rounds, CANDIDATES, GROUP, GROUPS)
    drawing = tl.full((), True, tl.int1)
    while drawing:
        # Inside the loop, the wait cannot be moved up over the work that needs no summaries.
        follow_previous_kernel(OVERLAP)
        summaries = load_summaries(header, RUNGS, GROUPS)
        tops, sums, _above = summaries
        limit_score = tl.maximum(limit_score, tl.load(header + record.FLOOR))
        issue_loads()

        top = tl.max(tops, 0)
        if (share > 0) & (top < INF) & (top > (0.0 if PROBS else -INF)) & (rounds < ROUNDS):
            masses, budget = sums, share
            if not PROBS:
                masses *= weigh(tops, top, scale, PROBS)
                budget *= tl.sum(masses.to(tl.float64), 0).to(tl.float32)
            masses = tl.where(rounds == 0, masses, left)
            groups = choose_groups(masses, luck)
            candidates = choose_tokens(
                row, groups, top, scale, limit_score, limit_token, luck, PROBS
            )
            token, in_doubt, leaders = screen(
                candidates, summaries, masses, top, scale, budget, PROBS, GROUP
            )
            if in_doubt:
                needed = ahead(tops, every, leaders[0][1], leaders[0][0] // GROUP)
                queued = tl.sum(needed.to(tl.int32), 0)
                # Reading a few groups too many is quicker than listing the rest.
                queued = tl.where(queued > GROUPS - GROUPS // 8, GROUPS, queued)
                team = tl.maximum(tl.minimum(team, tl.cdiv(queued, CHUNK)), 1)
                if member < team:
                    if queued < GROUPS:
                        record.enqueue(header, needed, GROUPS)
                    measure(
                        row, header, member * CHUNK, team * CHUNK, queued, leaders, top, scale,
                        PROBS, RAGGED, GROUP, GROUPS, LINE, CHUNK,
                    )  # fmt: skip
                    member = tl.where(last_to_arrive(header, team), 0, 1)
                if member == 0:
                    token, left = verdict(header, needed, leaders, budget, token, GROUP, GROUPS)
                    limit_token, limit_score, _ = leaders[LEADERS - 1]
        else:
            token = _argmax(row, tops, GROUP)
        team, rounds, drawing = 1, rounds + 1, (token < 0) & (member == 0)
        if drawing:
            luck = draw_luck(stream, rounds, CANDIDATES, GROUP, GROUPS)
    tl.store(out + draw, token, mask=member == 0)


@triton.jit
def _argmax(row: tl.tuple, tops: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    first = tl.argmax(tops, 0) * GROUP
    return first + tl.argmax(read(row, first + tl.arange(0, GROUP)), 0)
