"""Rotary positions in one kernel. Without Transformer Engine, Megatron launches up to thirty.

Shapes: t tokens, h heads, g K/V heads, n query heads for each of those, d channels of a head.
A row of `angles` has d of them in float32, of which the second half repeats the first.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _turning(angles, position, HALF: tl.constexpr):  # type: ignore[no-untyped-def]
    channel = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    angle = tl.load(angles + position * 2 * HALF + channel, channel < HALF)
    return tl.cos(angle), tl.sin(angle)


@triton.jit
def _turn(source, target, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr):  # type: ignore[no-untyped-def]
    """Copy some neighbouring heads, turned."""
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    channel = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    place, live = head * 2 * HALF + channel, (head < HEADS) & (channel < HALF)
    x = tl.load(source + place, live).to(tl.float32)
    y = tl.load(source + place + HALF, live).to(tl.float32)
    tl.store(target + place, x * cos - y * sin, live)
    tl.store(target + place + HALF, y * cos + x * sin, live)


@triton.jit(do_not_specialize=["sequences"])
def _rotate_kernel(  # type: ignore[no-untyped-def]
    heads, out, angles, bounds, sequences, sign, HEADS: tl.constexpr, HALF: tl.constexpr
):
    token = tl.program_id(0)
    if bounds is None:
        position = token // sequences
    else:
        sequence, past = 0, sequences
        while past - sequence > 1:
            middle = (sequence + past) // 2
            reached = tl.load(bounds + middle) <= token
            sequence = tl.where(reached, middle, sequence)
            past = tl.where(reached, past, middle)
        # Tokens past the last bound are padding, and may lie past the table too.
        position = tl.minimum(token, tl.load(bounds + sequences) - 1) - tl.load(bounds + sequence)
    cos, sin = _turning(angles, tl.maximum(position, 0), HALF)
    first = token.to(tl.int64) * HEADS * 2 * HALF
    _turn(heads + first, out + first, cos, sign * sin, HEADS, HALF)


def rotate(heads: Tensor, angles: Tensor, bounds: Tensor | None = None) -> Tensor:
    """Apply RoPE to `[s, b, h, d]`, or to `[t, h, d]`: sequences packed between their `bounds`.

    Row `i` of `angles` turns each sequence's position `i`.
    """
    return _Rotate.apply(heads, angles.contiguous(), bounds)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, heads: Tensor, angles: Tensor, bounds: Tensor | None) -> Tensor:
        context.save_for_backward(angles, bounds)
        return _rotated(heads, angles, bounds, 1.0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        angles, bounds = context.saved_tensors
        return _rotated(gradient, angles, bounds, -1.0), None, None


def _rotated(heads: Tensor, angles: Tensor, bounds: Tensor | None, sign: float) -> Tensor:
    out, (count, dim) = heads.new_empty(heads.shape), heads.shape[-2:]
    assert angles.shape[-1] == dim and angles.dtype == torch.float32
    sequences = heads.shape[1:-2].numel() if bounds is None else len(bounds) - 1
    _rotate_kernel[(heads.shape[:-2].numel(),)](
        heads.contiguous(), out, angles, bounds, sequences, sign, count, dim // 2
    )
    return out


@triton.jit
def _rotate_into_cache_kernel(  # type: ignore[no-untyped-def]
    query,
    key,
    value,
    out,
    keys,
    values,
    angles,
    positions,
    blocks,
    spare_block,
    query_strides,
    key_strides,
    value_strides,
    GROUP_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, group, groups = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    position, block = tl.load(positions + token), tl.load(blocks + token).to(tl.int64)
    cos, sin = _turning(angles, position, HALF)
    query += token * query_strides[0] + group * query_strides[1]
    _turn(query, out + (token * groups + group) * GROUP_SIZE * 2 * HALF, cos, sin, GROUP_SIZE, HALF)
    if block != spare_block:
        slot = ((block * BLOCK + position % BLOCK) * groups + group) * 2 * HALF
        _turn(key + token * key_strides[0] + group * key_strides[1], keys + slot, cos, sin, 1, HALF)
        channel = tl.arange(0, triton.next_power_of_2(2 * HALF))
        value += token * value_strides[0] + group * value_strides[1]
        live = channel < 2 * HALF
        tl.store(values + slot + channel, tl.load(value + channel, live), live)


def rotate_into_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    angles: Tensor,
    positions: Tensor,
    blocks: Tensor,
    spare_block: int,
) -> Tensor:
    """Return `query` `[t, g, n, d]` turned, as `[t, h, d]`, and cache the turned key and the value.

    Those are `[t, g, d]`, and the caches `[blocks, p, g, d]`. Token `i` is at `positions[i]` of its
    request, and goes to `blocks[i]` unless that is the `spare_block`.
    """
    tokens, groups, group_size, dim = query.shape
    assert query[0, 0].is_contiguous() and key.stride(2) == value.stride(2) == 1
    assert angles.shape[-1] == dim and angles.dtype == torch.float32 and angles.is_contiguous()
    assert keys.is_contiguous() and values.is_contiguous()
    out = query.new_empty(tokens, groups * group_size, dim)
    _rotate_into_cache_kernel[tokens, groups](
        *(query, key, value, out, keys, values, angles, positions, blocks, spare_block),
        *(query.stride()[:2], key.stride()[:2], value.stride()[:2]),
        *(group_size, dim // 2, keys.shape[1]),
        num_warps=2,
    )
    return out


def rotate_into_cache_in_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    angles: Tensor,
    positions: Tensor,
    blocks: Tensor,
    spare_block: int,
) -> Tensor:
    """The kernel's twin, for CPU."""
    chosen, kept = angles[positions, 0], blocks != spare_block

    def turned(heads: Tensor) -> Tensor:
        x, y = heads.chunk(2, -1)
        return (heads * chosen.cos() + torch.cat([-y, x], -1) * chosen.sin()).to(heads.dtype)

    slots = blocks[kept], positions[kept] % keys.shape[1]
    keys[slots], values[slots] = turned(key)[kept], value[kept]
    return turned(query.flatten(1, 2))
