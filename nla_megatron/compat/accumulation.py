"""Megatron's fused gradient accumulation, where Apex is missing.

Transformer Engine's layers and the embedding fuse without Apex. Megatron refuses the option all
the same, because its own linear layers, the LM head among them, call one Apex kernel.
"""

import functools
from types import SimpleNamespace

import torch
from torch import Tensor

from nla_megatron.compat.patching import find, override


@functools.cache
def accumulate_without_apex() -> None:
    """Put torch's accumulating product in that kernel's place."""
    from megatron.core.tensor_parallel import layers

    def accumulate(inputs: Tensor, output_gradient: Tensor, total: Tensor) -> None:
        if total.is_cuda and total.dtype != inputs.dtype:
            torch.addmm(total, output_gradient.T, inputs, out_dtype=total.dtype, out=total)
        else:
            layers._wgrad_gemm(total, output_gradient, inputs, accumulate=True)

    if not can_fuse_accumulation():
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
            wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate
        )
        override(layers, _grad_accum_fusion_available=True)


def can_fuse_accumulation() -> bool:
    return find("megatron.core.tensor_parallel.layers:_grad_accum_fusion_available")
