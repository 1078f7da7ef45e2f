"""Drawing a round of independent candidates, each down a tree of sums.

The four steps down choose a run of groups, a group, a column of it and a token, each by a race.
Tensors are `[lines, candidates, branches]`. A step has about `_FAN` branches, which gives a thread
one branch of one candidate, and keeps a candidate within a warp.
"""

import triton
import triton.language as tl

from nla_megatron.sampling.noise import exponential
from nla_megatron.sampling.tokens import INF, count_ahead, read, weigh

_FAN = tl.constexpr(16)


@triton.jit
def draw_luck(
    stream: tl.tensor,
    attempt: tl.tensor,
    CANDIDATES: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tuple:
    """Return for each step the factors that turn its branches' weights into speeds."""
    PADDED: tl.constexpr = triton.next_power_of_2(GROUPS)
    RUN: tl.constexpr = min(_FAN, PADDED)
    COLUMNS: tl.constexpr = min(_FAN, GROUP)
    numbers = 4 * (attempt * CANDIDATES + tl.arange(0, CANDIDATES))[None, :, None]
    return (
        _luck(stream, numbers, PADDED // RUN),
        _luck(stream, numbers + 1, RUN),
        _luck(stream, numbers + 2, COLUMNS),
        _luck(stream, numbers + 3, GROUP // COLUMNS),
    )


@triton.jit
def _luck(stream: tl.tensor, numbers: tl.tensor, BRANCHES: tl.constexpr) -> tl.tensor:
    return 1 / exponential(stream, (numbers << 16) + tl.arange(0, BRANCHES)[None, None, :])


@triton.jit
def choose_groups(masses: tl.tensor, luck: tl.tuple) -> tl.tensor:
    """Return each candidate's group, with a chance proportional to its entry of `masses`."""
    RUN: tl.constexpr = luck[1].shape[2]
    runs = tl.sum(tl.reshape(masses, (masses.shape[0] // RUN, RUN)), 1)
    firsts = _race(runs[None, None, :], luck[0]) * RUN
    groups = firsts + tl.arange(0, RUN)[None, None, :]
    return firsts + _race(tl.reshape(tl.gather(masses, tl.ravel(groups), 0), groups.shape), luck[1])


@triton.jit
def choose_tokens(
    row: tl.tuple,
    groups: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    limit_score: tl.tensor,
    limit_token: tl.tensor,
    luck: tl.tuple,
    PROBS: tl.constexpr,
) -> tl.tuple:
    """Draw in each of `groups` among the tokens ahead of a limit.

    Return vectors of the tokens, their scores, and the weight ahead of each in its own group.
    """
    COLUMNS: tl.constexpr = luck[2].shape[2]
    LINES: tl.constexpr = luck[3].shape[2]
    firsts, lines = groups * (LINES * COLUMNS), tl.arange(0, LINES) * COLUMNS
    ids = firsts + tl.arange(0, COLUMNS)[None, None, :] + lines[:, None, None]
    values = _read(row, ids)
    weights = weigh(values, top, scale, PROBS) * count_ahead(values, ids, limit_score, limit_token)
    firsts += _race(tl.sum(weights, 0, keep_dims=True), luck[2])

    column = firsts + lines[None, None, :]
    scores = _read(row, column)
    in_play = count_ahead(scores, column, limit_score, limit_token)
    tokens = firsts + _race(weigh(scores, top, scale, PROBS) * in_play, luck[3]) * COLUMNS
    scores = tl.max(tl.where(column == tokens, scores, -INF), 2, keep_dims=True)
    own = tl.sum(weights * count_ahead(values, ids, scores, tokens), 0, keep_dims=True)
    return _share(tokens), _share(scores), _share(tl.sum(own, 2))


@triton.jit
def _race(weights: tl.tensor, luck: tl.tensor) -> tl.tensor:
    speeds = tl.where(weights > 0, weights * luck, -1.0)
    won = speeds == tl.max(speeds, 2, keep_dims=True)
    return tl.max(tl.where(won, tl.arange(0, luck.shape[2])[None, None, :], 0), 2, keep_dims=True)


@triton.jit
def _read(row: tl.tuple, ids: tl.tensor) -> tl.tensor:
    """Flattening hides that neighbours are contiguous, of which a thread would take several."""
    return tl.reshape(read(row, tl.ravel(ids)), ids.shape)


@triton.jit
def _share(values: tl.tensor) -> tl.tensor:
    """Return a vector of which every warp has a copy, so that reducing it takes no barrier."""
    return tl.gather(tl.ravel(values), tl.arange(0, values.shape[1]), 0)
