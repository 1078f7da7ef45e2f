"""The scratch memory of one draw, through which the kernels talk: a header, then arrays.

Offsets count 4-byte words, and a field is fp32 unless it says otherwise. `GROUPS`, the number of
groups of tokens, is a multiple of `GROUP_STEP`, so the last few may be empty.
"""

import triton
import triton.language as tl

LEADERS = tl.constexpr(4)
"""How many candidates one read judges."""

GROUP_STEP = 8
"""This keeps the arrays aligned."""

FLOOR = tl.constexpr(0)  # the lowest score that top-k keeps
ARRIVED = tl.constexpr(1)  # int32: how many programs have finished their share of a second read
HEADER = tl.constexpr(8)

# The arrays, of `GROUPS` words each.
QUEUE = tl.constexpr(0)  # int32: the groups to read again
AHEAD = tl.constexpr(1)  # one for each leader: the weight ahead of it
MAXIMA = tl.constexpr(AHEAD + LEADERS)
SUMS = tl.constexpr(MAXIMA + 1)  # weights, relative to the group's own maximum
ABOVE = tl.constexpr(SUMS + 1)  # one for each rung: the weight above it


def size(groups: int, rungs: int) -> int:
    """Return the bytes of one draw."""
    return 4 * (HEADER.value + (ABOVE.value + rungs) * groups)


@triton.jit
def locate(
    scratch: tl.tensor, draw: tl.tensor, GROUPS: tl.constexpr, RUNGS: tl.constexpr
) -> tl.tensor:
    """Return the address of a draw's header."""
    start = tl.multiple_of(scratch.to(tl.pointer_type(tl.float32)), 16)
    return start + draw.to(tl.int64) * (HEADER + (ABOVE + RUNGS) * GROUPS)


@triton.jit
def array(header: tl.tensor, which: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    return header + (HEADER + which * GROUPS)


@triton.jit
def load_array(
    header: tl.tensor, which: tl.tensor, PADDING: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """Return a whole array, padded to a power of two."""
    every = tl.arange(0, triton.next_power_of_2(GROUPS))
    return tl.load(array(header, which, GROUPS) + every, mask=every < GROUPS, other=PADDING)


@triton.jit
def enqueue(header: tl.tensor, chosen: tl.tensor, GROUPS: tl.constexpr) -> None:
    """List the groups that are `chosen`, for all this program's threads to read."""
    slots = tl.cumsum(chosen.to(tl.int32), 0) - 1
    queue = as_int32(array(header, QUEUE, GROUPS))
    tl.store(queue + slots, tl.arange(0, chosen.shape[0]), mask=chosen)
    tl.debug_barrier()


@triton.jit
def dequeue(
    header: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    GROUPS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Return `CHUNK` groups. Past the queue's end they are `GROUPS`, which holds no token.

    A queue of all groups is not read, so need not have been written.
    """
    slots = start + tl.arange(0, CHUNK)
    queue = as_int32(array(header, QUEUE, GROUPS))
    listed = tl.load(queue + slots, mask=(slots < length) & (length < GROUPS), other=GROUPS)
    return tl.where(length < GROUPS, listed, tl.minimum(slots, GROUPS))


@triton.jit
def as_int32(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int32))
