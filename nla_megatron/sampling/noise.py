"""Randomness in kernels: a 64-bit stream for each draw, and races run with it."""

import triton
import triton.language as tl


@triton.jit
def split_mix(state: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return output number `index`, from 0, of the generator SplitMix64 started at `state`."""
    bits = state.to(tl.uint64) + (index.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def torch_random(seed: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Return the int64 that `Tensor.random_` gives first on a CUDA generator in this state."""
    low, high = (offset >> 2).to(tl.uint32), (offset >> 34).to(tl.uint32)
    zero = tl.zeros_like(low)
    first, second, _, _ = tl.philox(seed, low, high, zero, zero)
    return ((first & 0x7FFFFFFF).to(tl.int64) << 32) | second.to(tl.int64)


@triton.jit
def exponential(stream: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Return a standard exponential variate for each of `lanes`."""
    uniform = ((split_mix(stream, lanes) >> 32).to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32
    # Small variates win, and 1 - uniform would round their digits away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 2.0**-5, series, -tl.log(tl.maximum(1 - uniform, 2.0**-25)))


@triton.jit
def race(weights: tl.tensor, stream: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Return speeds, of which each is the highest with a chance proportional to its weight.

    A speed is the weight over an exponential variate, or -1 for no weight. It needs no sum, so the
    runners may be spread over programs and ranks.
    """
    return tl.where(weights > 0, weights / exponential(stream, lanes), -1.0)
