"""Gated DeltaNet in an engine: two Triton kernels that advance cached states where they lie.

A step reads and writes each state once, and the host needs to know nothing of its rows, so a CUDA
graph can hold it. Prompts take the same kernels token by token. A state thus has the same bits
however its prompt was cut into steps. `delta_rule.py` names the shapes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nla_megatron.kernels.delta_rule import Projected, State, Weights, mix_in_torch

_CHANNELS, _PROMPT_TOKENS, _VALUES = 256, 16, 32
"""What one program takes at a time."""


class Rows(NamedTuple):
    """Each is `[r]`. A row with no tokens is padding, and touches no state."""

    firsts: Tensor
    ends: Tensor
    sources: Tensor
    """The slot of the state that a row starts from."""
    targets: Tensor
    """The slot for the state that it ends with."""


def advance(tokens: Projected, weights: Weights, rows: Rows, cache: State, into: State) -> Tensor:
    """Return `[t, h, v]` in float32, with zeros for tokens of no row. `into` may be `cache`."""
    run = advance_in_triton if cache.memory.is_cuda else advance_in_torch
    return run(tokens, weights, rows, cache, into)


@triton.jit
def _inputs_at(inputs, past, place, live, STRIDE, CHANNELS, REACH):  # type: ignore[no-untyped-def]
    """Load a row's inputs. Those at negative places come from its state."""
    place = place.to(tl.int64)[:, None]
    own = tl.load(inputs + place * STRIDE, live & (place >= 0), other=0.0)
    earlier = tl.load(past + (place + REACH) * CHANNELS, live & (place < 0), other=0.0)
    return tl.where(place >= 0, own, earlier)


@triton.jit
def _convolution_kernel(  # type: ignore[no-untyped-def]
    inputs,
    weight,
    out,
    recent,
    new_recent,
    firsts,
    ends,
    sources,
    targets,
    TOKEN_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    PADDED_REACH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program takes some channels of one row."""
    row = tl.program_id(0)
    first = tl.load(firsts + row).to(tl.int64)
    count = tl.load(ends + row) - first
    if count <= 0:
        return
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists = channel < CHANNELS
    inputs += first * TOKEN_STRIDE + channel // GROUP_WIDTH * GROUP_STRIDE + channel % GROUP_WIDTH
    past = recent + tl.load(sources + row).to(tl.int64) * (REACH * CHANNELS) + channel

    begin = 0
    while begin < count:
        token = begin + tl.arange(0, TOKENS)
        live = (token < count)[:, None] & exists
        total = tl.zeros([TOKENS, BLOCK], tl.float32)
        for tap in tl.static_range(REACH + 1):
            x = _inputs_at(inputs, past, token + (tap - REACH), live, TOKEN_STRIDE, CHANNELS, REACH)
            factor = tl.load(weight + channel * (REACH + 1) + tap, exists, other=0.0)
            total += x.to(tl.float32) * factor.to(tl.float32)
        place = (first + token)[:, None] * CHANNELS + channel
        tl.store(out + place, total * tl.sigmoid(total), live)
        begin += TOKENS

    kept = tl.arange(0, PADDED_REACH)
    is_kept = (kept < REACH)[:, None] & exists
    last = _inputs_at(inputs, past, count - REACH + kept, is_kept, TOKEN_STRIDE, CHANNELS, REACH)
    tl.debug_barrier()  # another thread may still be reading what this one will overwrite
    slot = tl.load(targets + row).to(tl.int64)
    tl.store(new_recent + (slot * REACH + kept[:, None]) * CHANNELS + channel, last, is_kept)


@triton.jit
def _unit(pointers, live):  # type: ignore[no-untyped-def]
    x = tl.load(pointers, live, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def _recurrence_kernel(  # type: ignore[no-untyped-def]
    mixed,
    strengths,
    decays,
    log_rates,
    decay_biases,
    out,
    memory,
    new_memory,
    firsts,
    ends,
    sources,
    targets,
    TOKEN_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PADDED_K: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
):
    """One program keeps some columns of one head's matrix in registers, for all of one row."""
    HEADS: tl.constexpr = GROUPS * GROUP_SIZE
    GROUP_WIDTH: tl.constexpr = 2 * K + GROUP_SIZE * V
    PARTS: tl.constexpr = (V + BLOCK - 1) // BLOCK
    # Programs that run side by side take neighbouring memory.
    head, part, row = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS, tl.program_id(1)
    token, end = tl.load(firsts + row).to(tl.int64), tl.load(ends + row)
    if token >= end:
        return
    group, member = head // GROUP_SIZE, head % GROUP_SIZE
    k, v = tl.arange(0, PADDED_K), part * BLOCK + tl.arange(0, BLOCK)
    tile, live = (head * K + k[:, None]) * V + v[None, :], (k < K)[:, None] & (v < V)[None, :]
    source = tl.load(sources + row).to(tl.int64) * (HEADS * K * V)
    state = tl.load(memory + source + tile, live, other=0.0)
    rate = tl.exp(tl.load(log_rates + head).to(tl.float32))
    bias = tl.load(decay_biases + head).to(tl.float32)

    while token < end:
        own = mixed + (token * GROUPS + group) * GROUP_WIDTH
        query, key = _unit(own + k, k < K) * SCALE, _unit(own + K + k, k < K)
        value = tl.load(own + 2 * K + member * V + v, v < V, other=0.0).to(tl.float32)
        place = token * TOKEN_STRIDE + group * GROUP_STRIDE + member
        strength = tl.sigmoid(tl.load(strengths + place).to(tl.float32))
        x = tl.load(decays + place).to(tl.float32) + bias
        # Softplus. For small x, 1 + exp(x) would round most of it away.
        small = tl.exp(-tl.abs(x))
        tail = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        state *= tl.exp(-rate * (tl.maximum(x, 0.0) + tail))
        correction = strength * (value - tl.sum(state * key[:, None], 0))
        state += key[:, None] * correction[None, :]
        tl.store(out + (token * HEADS + head) * V + v, tl.sum(state * query[:, None], 0), v < V)
        token += 1

    target = tl.load(targets + row).to(tl.int64) * (HEADS * K * V)
    tl.store(new_memory + target + tile, state, live)


def advance_in_triton(
    tokens: Projected, weights: Weights, rows: Rows, cache: State, into: State
) -> Tensor:
    assert all(x.is_contiguous() for x in (*weights, *rows, *cache, *into))
    assert tokens.strength.stride() == tokens.decay.stride()
    assert tokens.inputs.stride(2) == tokens.decay.stride(2) == 1
    (count, groups, width), (_, heads, keys, values) = tokens.inputs.shape, cache.memory.shape
    mixed = tokens.inputs.new_empty(count, groups, width)
    out = cache.memory.new_zeros(count, heads, values)
    reach, row_count = cache.recent.shape[1], len(rows.firsts)
    _convolution_kernel[row_count, triton.cdiv(groups * width, _CHANNELS)](
        *(tokens.inputs, weights.convolution, mixed, cache.recent, into.recent, *rows),
        *(*tokens.inputs.stride()[:2], width, groups * width, reach),
        PADDED_REACH=triton.next_power_of_2(reach),
        TOKENS=1 if count == row_count else _PROMPT_TOKENS,
        BLOCK=_CHANNELS,
    )
    _recurrence_kernel[heads * triton.cdiv(values, _VALUES), row_count](
        *(mixed, tokens.strength, tokens.decay, weights.log_rate, weights.decay_bias, out),
        *(cache.memory, into.memory, *rows),
        *(*tokens.decay.stride()[:2], groups, heads // groups, keys, values),
        PADDED_K=triton.next_power_of_2(keys),
        BLOCK=_VALUES,
        SCALE=keys**-0.5,
    )
    return out


def advance_in_torch(
    tokens: Projected, weights: Weights, rows: Rows, cache: State, into: State
) -> Tensor:
    out = cache.memory.new_zeros(len(tokens.inputs), *cache.memory.shape[1::2])
    firsts, ends, sources, targets = (x[rows.ends > rows.firsts].long() for x in rows)
    if not len(firsts):
        return out
    places = torch.cat(list(map(torch.arange, firsts.tolist(), ends.tolist()))).to(out.device)
    start = State(cache.recent[sources], cache.memory[sources])
    out[places], (into.recent[targets], into.memory[targets]) = mix_in_torch(
        tokens.at(places), weights, cache.memory.shape[2], (ends - firsts).tolist(), start
    )
    return out
