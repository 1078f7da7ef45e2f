"""The scratch memory of one draw, through which the kernels talk: a header, then five arrays.

Offsets count 4-byte words, and a field is fp32 unless it says otherwise. `GROUPS`, the number of
groups of tokens, is a multiple of `GROUP_STEP`, so the last few may be empty.
"""

import triton
import triton.language as tl

CANDIDATES = tl.constexpr(4)
"""How many are drawn at once. All are rejected with a chance of at most `(1 - p) ** CANDIDATES`."""

GROUP_STEP = 8
"""This keeps the arrays aligned. It is also the smallest chunk for which `JOBS` fits in one."""

# Written by the scan.
STREAM = tl.constexpr(0)  # int64: the draw's randomness
SOURCE = tl.constexpr(2)  # int64: its row of the scores
SCALE = tl.constexpr(4)  # log2(e) / temperature
TOP_P = tl.constexpr(5)  # inf for no filter, 0 for argmax
TOP_K = tl.constexpr(6)  # int32: 0 for no filter
FLOOR = tl.constexpr(7)  # the lowest score that top-k keeps
QUEUED = tl.constexpr(8)  # int32: the length of the queue; stays 0 if the token is known
JOB_COUNT = tl.constexpr(9)  # int32, in the first draw's header: the jobs of the whole batch
# Written with the candidates.
TOP = tl.constexpr(10)  # the highest score
BUDGET = tl.constexpr(11)  # the most weight that may lie ahead of a kept token
TOKENS = tl.constexpr(12)  # int32; this and the next two have an entry for each candidate
SCORES = tl.constexpr(16)
BOUNDS = tl.constexpr(20)  # at most this weight lies ahead of it
HEADER = tl.constexpr(24)

# The arrays, of `GROUPS` words each.
MAXIMA = tl.constexpr(0)
SUMS = tl.constexpr(1)  # weights, relative to the group's own maximum
QUEUE = tl.constexpr(2)  # int32: the groups to read again
EXACT = tl.constexpr(3)  # each group's weight ahead of the best candidate
JOBS = tl.constexpr(4)  # for each chunk of the queue a weight for each candidate; then job slots
ARRAYS = tl.constexpr(5)


@triton.jit
def locate(scratch: tl.tensor, draw: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Return the address of a draw's header."""
    return scratch + draw.to(tl.int64) * (HEADER + ARRAYS * GROUPS)


@triton.jit
def array(header: tl.tensor, WHICH: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    return header + (HEADER + WHICH * GROUPS)


@triton.jit
def load_array(
    header: tl.tensor, WHICH: tl.constexpr, PADDING: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """Return a whole array, padded to a power of two."""
    every = tl.arange(0, triton.next_power_of_2(GROUPS))
    return tl.load(array(header, WHICH, GROUPS) + every, mask=every < GROUPS, other=PADDING)


@triton.jit
def job_slot(
    scratch: tl.tensor, index: tl.tensor, GROUPS: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tensor:
    """Return an address in the batch's list of jobs, to which each draw lends `CHUNKS` slots."""
    jobs = array(locate(scratch, index // CHUNKS, GROUPS), JOBS, GROUPS)
    return as_int32(jobs + CHUNKS * CANDIDATES + index % CHUNKS)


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
    """Return `CHUNK` groups. Past the queue's end they are `GROUPS`, which holds no token."""
    slots = start + tl.arange(0, CHUNK)
    queue = as_int32(array(header, QUEUE, GROUPS))
    # Masking the load by `length` would make it wait for the load of `length`.
    return tl.where(slots < length, tl.load(queue + slots, mask=slots < GROUPS), GROUPS)


@triton.jit
def as_int32(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int32))


@triton.jit
def as_int64(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))
