"""Judging a round of candidates by the groups' summaries alone.

A candidate is the tuple `(token, score, weight ahead of it in its own group)`. It *leads* if it is
ahead of all that were drawn before it. Top-p keeps all that is ahead of a kept token, so only a
leader can be the first candidate that is kept.
"""

import triton
import triton.language as tl

from nla_megatron.sampling.record import LEADERS
from nla_megatron.sampling.scan import rung
from nla_megatron.sampling.tokens import ahead, weigh


@triton.jit
def screen(
    candidates: tl.tuple,
    summaries: tl.tuple,
    masses: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    budget: tl.tensor,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Go through the leaders until one is surely kept, or `LEADERS` are in doubt.

    Return that token or -1, whether any is in doubt, and those leaders, padded in front with
    repeats. The last leader is listed even if it is surely rejected: the next round needs the
    weight ahead of it.
    """
    # Had the list started as the first leader, Triton would not see the loop change it.
    leader, nobody = _pick(candidates, 0), (-1, 0.0, 0.0)
    doubtful = (nobody, nobody, nobody, nobody)
    kept, count = tl.full((), -1, tl.int32), tl.zeros((), tl.int32)
    searching = tl.full((), True, tl.int1)
    while searching:
        least, most = _bounds(leader, summaries, masses, top, scale, PROBS, GROUP)
        if most <= budget:
            kept, searching = leader[0], False
        else:
            following = _next_leader(candidates, leader)
            searching = following[0] != leader[0]
            if (least <= budget) | ~searching:
                if count == 0:
                    doubtful = (leader, leader, leader, leader)
                doubtful = (doubtful[1], doubtful[2], doubtful[3], leader)
                count += 1
            leader, searching = following, searching & (count < LEADERS)
    return kept, count > 0, doubtful


@triton.jit
def _bounds(
    leader: tl.tuple,
    summaries: tl.tuple,
    masses: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    PROBS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Return the least and the most weight that can lie ahead of `leader`.

    A group whose maximum is ahead holds at least that maximum, and at most its entry of `masses`.
    Its weight above a rung is an upper bound if the leader is above that rung, and else a lower.
    """
    token, score, own = leader
    tops, sums, above = summaries
    least, most = weigh(tops, top, scale, PROBS), masses
    for index in tl.static_range(len(above)):
        cleared = score > rung(sums, index, GROUP)
        least = tl.where(cleared, least, tl.maximum(least, above[index]))
        most = tl.where(cleared, tl.minimum(most, above[index]), most)
    every, group = tl.arange(0, tops.shape[0]), token // GROUP
    counted = ahead(tops, every, score, group) & (every != group)
    both = tl.join(tl.where(counted, least, 0.0), tl.where(counted, most, 0.0))
    return tl.split(own + tl.sum(both, 0))


@triton.jit
def _next_leader(candidates: tl.tuple, leader: tl.tuple) -> tl.tuple:
    """Return the leader after this one, or this one again if it is the last."""
    tokens, scores, _ = candidates
    COUNT: tl.constexpr = tokens.shape[0]
    numbers = tl.arange(0, COUNT)
    order = tl.where(tokens == leader[0], numbers + COUNT, 2 * COUNT)
    order = tl.where(ahead(scores, tokens, leader[1], leader[0]), numbers, order)
    return _pick(candidates, tl.min(order, 0) % COUNT)


@triton.jit
def _pick(candidates: tl.tuple, number: tl.tensor) -> tl.tuple:
    tokens, scores, own = candidates
    chosen = tl.arange(0, tokens.shape[0]) == number
    return _only(tokens, chosen), _only(scores, chosen), _only(own, chosen)


@triton.jit
def _only(vector: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, vector, 0), 0)
