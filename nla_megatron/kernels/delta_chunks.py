"""Gated DeltaNet over whole rows, with a backward, on flash-linear-attention's kernels."""

import functools
from importlib import metadata

import torch
from packaging.version import Version
from torch import Tensor

from nla_megatron.kernels.delta_rule import Projected, Weights, split_heads

LOWEST_VERSION = "0.6.2"
"""Older ones may refuse the backward on Hopper, under the Triton that torch 2.11 brings."""

_HEAD_WIDTHS = {64, 128, 256}


@functools.cache
def is_installed() -> bool:
    try:
        return Version(metadata.version("fla-core")) >= Version(LOWEST_VERSION)
    except metadata.PackageNotFoundError:
        return False


def suits(tokens: Tensor, *head_widths: int) -> bool:
    """Its products round to half precision, so a run in float32 must not use them."""
    return tokens.is_cuda and tokens.dtype == torch.bfloat16 and set(head_widths) <= _HEAD_WIDTHS


def mix_in_chunks(tokens: Projected, weights: Weights, key_width: int, bounds: Tensor) -> Tensor:
    """Return `[t, h, v]` for rows that begin and end at `bounds`, as `mix_in_torch` does.

    The library lays out the chunks on the host, once for all blocks that pass the same `bounds`.
    """
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    inputs = tokens.inputs.flatten(1)[None]
    mixed, _ = causal_conv1d(inputs, weights.convolution, activation="silu", cu_seqlens=bounds)
    query, key, value = split_heads(mixed[0], tokens, key_width)
    log_decay, strength = weights.gates(tokens)
    output, _ = chunk_gated_delta_rule(
        *(x[None] for x in (query, key, value, log_decay, strength)),
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds,
    )
    return output[0]
