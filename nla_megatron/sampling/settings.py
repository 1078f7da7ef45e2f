"""A draw's own row, parameters and randomness, from the arguments of the call."""

import triton
import triton.language as tl

from nla_megatron.sampling.noise import split_mix, torch_random
from nla_megatron.sampling.tokens import INF, LOG2_E

COMMON = ("scratch", "rows", "last_row", "requests", "last_request", "temperature")
"""The arguments of every kernel that change from call to call, so must not be specialised on."""


@triton.jit
def look_up(table: tl.tensor, draw: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Return a draw's entry of `table`, clamped to `last`. `None` is the identity."""
    index = draw.to(tl.int64)
    if table is not None:
        index = tl.minimum(tl.maximum(tl.load(table + draw).to(tl.int64), 0), last)
    return index


@triton.jit
def setting(value: tl.tensor, request: tl.tensor) -> tl.tensor:
    """Return a parameter that came as a number, or as the address of one for each request."""
    value += tl.zeros((), tl.int32)  # the interpreter passes a float as Python's own
    if value.dtype.is_ptr():
        value = tl.load(value + request)
    return value


@triton.jit
def scale_for(temperature: tl.tensor) -> tl.tensor:
    """Return the factor that makes a logit a power of 2. The bounds keep 0 × inf out of weights."""
    return LOG2_E / tl.minimum(tl.where(temperature > 1e-30, temperature, 1e-30), 1e30)


@triton.jit
def share_kept(
    temperature: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, PROBS: tl.constexpr
) -> tl.tensor:
    """Return `top_p`, or inf for no filter, or 0 for argmax."""
    greedy = (top_p <= 0) if PROBS else (~(temperature > 0) | (top_k == 1))
    return tl.where(greedy, 0.0, tl.where((top_p > 0) & (top_p < 1), top_p, INF))


@triton.jit
def stream_for(
    draw: tl.tensor,
    request: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    entropy: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
) -> tl.tensor:
    """As the twin's `streams`. The generator's number is at `entropy`, or else yet to compute."""
    stream = split_mix(torch_random(seed, offset) if entropy is None else tl.load(entropy), draw)
    if seeds is not None:
        own_seed, position = tl.load(seeds + request), tl.load(positions + request)
        own_stream = split_mix(split_mix(own_seed, tl.zeros_like(draw)), position)
        stream = tl.where(own_seed >= 0, own_stream, stream)
    return stream
