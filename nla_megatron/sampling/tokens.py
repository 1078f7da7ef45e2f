"""What every kernel knows about tokens: how to read them, their order and their weights.

A `row` is the tuple `(first score's address, readable, vocab_size)`. `readable` is `vocab_size`
rounded up within the row, which keeps loads 16 bytes wide for a vocabulary of any size.
"""

import math

import triton
import triton.language as tl

from nla_megatron.sampling.launch import issue_loads

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(math.log2(math.e))
LAST_ID = tl.constexpr(2**31 - 1)


def readable_length(vocab_size: int, width: int) -> int:
    return min(width, (vocab_size + 15) // 16 * 16)


@triton.jit
def read(row: tl.tuple, ids: tl.tensor) -> tl.tensor:
    """Return the scores of `ids` in fp32, with -inf for NaN and for padding."""
    start, readable, vocab_size = row
    return _clean(tl.load(start + ids, mask=ids < readable), ids < vocab_size)


@triton.jit
def read_tile(
    row: tl.tuple, groups: tl.tensor, GROUP: tl.constexpr, LINE: tl.constexpr
) -> tl.tensor:
    """As `read`, for the tokens in `groups` `[N]`, as `[GROUP // LINE, N, LINE]`.

    Loaded like this, the first axis lies within a thread and the last within a warp, so reducing
    a group takes few shuffles and no shared memory.
    """
    LINES: tl.constexpr = GROUP // LINE
    N: tl.constexpr = groups.shape[0]
    lines = tl.reshape(groups[None, :] * LINES + tl.arange(0, LINES)[:, None], (LINES * N,))
    ids = lines[:, None] * LINE + tl.arange(0, LINE)[None, :]
    start, readable, vocab_size = row
    # Streaming the scores must not push the summaries out of the cache.
    scores = tl.load(start + ids, mask=ids < readable, eviction_policy="evict_first")
    issue_loads()
    return tl.reshape(_clean(scores, ids < vocab_size), (LINES, N, LINE))


@triton.jit
def _clean(scores: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(real, tl.maximum(scores.to(tl.float32), -INF), -INF)  # the maximum drops NaN


@triton.jit
def ahead(scores: tl.tensor, ids: tl.tensor, score: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Say which of `ids` come before `token`: a higher score, or the same and a lower id."""
    return (scores > score) | ((scores == score) & (ids < token))


@triton.jit
def count_ahead(scores: tl.tensor, ids: tl.tensor, score: tl.tensor, token: tl.tensor) -> tl.tensor:
    """As `ahead`, as a factor of 1 or 0, in half the instructions. `score` must be below inf."""
    return (scores >= tl.where(ids < token, score, next_up(score))).to(tl.float32)


@triton.jit
def next_up(scores: tl.tensor) -> tl.tensor:
    """Return the lowest fp32 number above each score."""
    return from_rank(to_rank(scores, 0) + 1, 0)


@triton.jit
def weigh(scores: tl.tensor, top: tl.tensor, scale: tl.tensor, PROBS: tl.constexpr) -> tl.tensor:
    """Return probabilities as they are, and for logits their weight where `top` weighs 1."""
    return tl.maximum(scores, 0.0) if PROBS else tl.exp2((scores - top) * scale)


@triton.jit
def to_rank(scores: tl.tensor, spare: tl.tensor) -> tl.tensor:
    """Number a dtype's values in order. Its fp32 form has `spare` low bits that are always 0."""
    magnitude = (scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> spare
    return tl.where(scores < 0, -magnitude, magnitude)


@triton.jit
def from_rank(ranks: tl.tensor, spare: tl.tensor) -> tl.tensor:
    magnitude = (tl.abs(ranks) << spare).to(tl.float32, bitcast=True)
    return tl.where(ranks < 0, -magnitude, magnitude)
