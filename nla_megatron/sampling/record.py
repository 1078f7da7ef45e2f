"""The scratch memory of one draw, through which the kernels talk: a header, then four arrays.

Offsets count 4-byte words. Each array has an entry for each group of tokens.
"""

import triton
import triton.language as tl

STREAM = tl.constexpr(0)  # int64: the draw's randomness
SOURCE = tl.constexpr(2)  # int64: its row of the scores
SCALE = tl.constexpr(4)  # log2(e) / temperature
TOP_P = tl.constexpr(5)  # inf for no filter, 0 for argmax
TOP_K = tl.constexpr(6)  # int32: 0 for no filter
FLOOR = tl.constexpr(7)  # the lowest score that top-k keeps
ARRIVALS = tl.constexpr(8)  # int32: how many programs have finished their share of a read
HEADER = tl.constexpr(12)
ARRAYS = tl.constexpr(4)


@triton.jit
def locate(scratch: tl.tensor, draw: tl.tensor, groups: tl.constexpr) -> tl.tuple:
    """Return the addresses of a draw's header and arrays.

    `maxima` and `sums` summarise the groups, each sum relative to its own group's maximum.
    `queue` lists the groups to read again, and `exact` takes what that read finds.
    """
    header = scratch + draw.to(tl.int64) * (HEADER + ARRAYS * groups)
    maxima = header + HEADER
    return header, maxima, maxima + groups, as_int32(maxima + 2 * groups), maxima + 3 * groups


@triton.jit
def enqueue(queue: tl.tensor, chosen: tl.tensor, groups: tl.tensor) -> None:
    """List the `chosen` ones of `groups`, for every thread of this program to read."""
    tl.store(queue + tl.cumsum(chosen.to(tl.int32), 0) - 1, groups, mask=chosen)
    tl.debug_barrier()


@triton.jit
def dequeue(
    queue: tl.tensor, start: tl.tensor, length: tl.tensor, groups: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """Return `CHUNK` entries. Those past the end are `groups`, the first that holds no token."""
    slots = start + tl.arange(0, CHUNK)
    return tl.load(queue + slots, mask=slots < length, other=groups)


@triton.jit
def as_int32(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int32))


@triton.jit
def as_int64(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))
