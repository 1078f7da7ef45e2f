"""The second read of the queued groups, for the exact weight ahead of each doubtful leader."""

import triton
import triton.language as tl

from nla_megatron.sampling import record
from nla_megatron.sampling.launch import issue_loads
from nla_megatron.sampling.record import LEADERS
from nla_megatron.sampling.tokens import INF, next_up, weigh


@triton.jit
def measure(
    row: tl.tuple,
    header: tl.tensor,
    start: tl.tensor,
    step: tl.tensor,
    queued: tl.tensor,
    leaders: tl.tuple,
    top: tl.tensor,
    scale: tl.tensor,
    PROBS: tl.constexpr,
    RAGGED: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LINE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Fill in `AHEAD` for the chunk of the queue at `start`, and at every `step` from there."""
    found = record.array(header, record.AHEAD + tl.arange(0, LEADERS)[None, :], GROUPS)
    following = record.dequeue(header, start + step, queued, GROUPS, CHUNK)
    lines = _load(row, record.dequeue(header, start, queued, GROUPS, CHUNK), GROUP, LINE)
    while start < queued:
        groups = record.dequeue(header, start, queued, GROUPS, CHUNK)[:, None]
        start += step
        # A program may have a whole row to itself, so it loads ahead.
        next_lines = _load(row, following, GROUP, LINE)
        following = record.dequeue(header, start + step, queued, GROUPS, CHUNK)
        issue_loads()

        tile: tl.tuple = ()
        for line in tl.static_range(len(lines)):
            values = lines[line].to(tl.float32)
            weights = tl.maximum(weigh(values, top, scale, PROBS), 0.0)  # the maximum drops NaN
            if RAGGED:
                ids = groups * GROUP + line * LINE + tl.arange(0, LINE)[None, :]
                weights = tl.where(ids < row[2], weights, 0.0)
            tile += ((weights if PROBS else values, weights),)
        sums: tl.tuple = (_sum_ahead(tile, groups, leaders[0], GROUP),)
        for index in tl.static_range(1, LEADERS):
            latest = sums[index - 1]
            if leaders[index][0] != leaders[index - 1][0]:
                latest = _sum_ahead(tile, groups, leaders[index], GROUP)
            sums += (latest,)
        tl.store(found + groups, _side_by_side(sums), mask=groups < GROUPS)
        lines = next_lines


@triton.jit
def _load(row: tl.tuple, groups: tl.tensor, GROUP: tl.constexpr, LINE: tl.constexpr) -> tl.tuple:
    """Return the groups' raw scores as lines `[groups, LINE]`. Nothing waits for them yet."""
    start, readable, _ = row
    ids = groups[:, None] * GROUP + tl.arange(0, LINE)[None, :]
    lines: tl.tuple = ()
    for offset in tl.static_range(0, GROUP, LINE):
        lines += (tl.load(start + ids + offset, mask=ids < readable - offset, other=-INF),)
    return lines


@triton.jit
def _sum_ahead(
    tile: tl.tuple, groups: tl.tensor, leader: tl.tuple, GROUP: tl.constexpr
) -> tl.tensor:
    """Return each group's weight ahead of `leader`, which is right for all but its own group.

    In any other, either all ties are ahead or none is, so a token takes one comparison.
    """
    token, score, _ = leader
    lowest = tl.where(groups < token // GROUP, score, next_up(score))
    sums = tl.zeros_like(tile[0][0])
    for line in tl.static_range(len(tile)):
        values, weights = tile[line]
        # A product needs no predicate register, for which the comparisons would queue.
        sums = tl.fma((values >= lowest).to(tl.float32), weights, sums)
    return tl.sum(sums, 1)


@triton.jit
def last_to_arrive(header: tl.tensor, team: tl.tensor) -> tl.tensor:
    """Say whether the rest of the `team` has finished. If so, its stores can be read."""
    tl.debug_barrier()
    arrived = team - 1
    if team > 1:
        arrived = tl.atomic_add(record.as_int32(header + record.ARRIVED), 1, sem="acq_rel")
    return arrived == team - 1


@triton.jit
def verdict(
    header: tl.tensor,
    needed: tl.tensor,
    leaders: tl.tuple,
    budget: tl.tensor,
    otherwise: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tuple:
    """Return the first leader that is kept or `otherwise`, and the weights ahead of the last."""
    measured: tl.tuple = ()
    for index in tl.static_range(LEADERS):
        measured += (record.load_array(header, record.AHEAD + index, 0.0, GROUPS),)
    issue_loads()
    every = tl.arange(0, needed.shape[0])
    exact: tl.tuple = ()
    for index in tl.static_range(LEADERS):
        token, _, own = leaders[index]
        exact += (tl.where(every == token // GROUP, own, tl.where(needed, measured[index], 0.0)),)
    kept = tl.sum(_side_by_side(exact), 0) <= budget
    first = tl.min(tl.where(kept, tl.arange(0, LEADERS), LEADERS), 0)
    for index in tl.static_range(LEADERS):
        otherwise = tl.where(first == index, leaders[index][0], otherwise)
    return otherwise, exact[LEADERS - 1]


@triton.jit
def _side_by_side(vectors: tl.tuple) -> tl.tensor:
    """Return four vectors as the columns of a table, which takes one store or one reduction."""
    first, second, third, fourth = vectors
    table = tl.join(tl.join(first, third), tl.join(second, fourth))
    return tl.reshape(table, (first.shape[0], 4))
