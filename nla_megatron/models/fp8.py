"""FP8 weights, as a transform of a loaded model that is only to be run."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nla_megatron.compat.layer_seams import is_whole_linear, multiply_with, replace_weight
from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError
from nla_megatron.kernels import fp8
from nla_megatron.models.architecture import Architecture
from nla_megatron.runtime.layout import Layout


def layout_for_fp8(layout: Layout, architecture: Architecture) -> Layout:
    """Return the layout that the model is to be built with, or say what stands in the way."""
    on_gpu = torch.cuda.is_available()
    obstacles = {
        "a model with experts": architecture.flags.get("num_experts"),
        "an encoder-decoder": architecture.is_encoder_decoder,
        "tensor parallelism": layout.tensor_model_parallel_size > 1,
        "Transformer Engine's layers": layout.transformer_impl == "transformer_engine",
        "--fp16 or --nla-fp32 on a GPU": on_gpu and layout.params_dtype != torch.bfloat16,
        "a GPU older than Ada or Hopper": on_gpu and torch.cuda.get_device_capability() < (8, 9),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise InputError(f"--nla-fp8 does not work with {obstacle}. Drop one or the other.")
    return replace(layout, transformer_impl="local")


@torch.no_grad()
def to_fp8(model: Model) -> None:
    """Quantize the blocks' linear layers, but for any whose sizes the kernels cannot take."""
    from nla_megatron.compat.fusion_seams import fuse_swiglu

    for layer in filter(is_whole_linear, model.decoder.layers.modules()):
        if not any(size % fp8.ALIGNMENT for size in layer.weight.shape):
            weight, scales = fp8.quantize(layer.weight)
            replace_weight(layer, nn.Parameter(weight, requires_grad=False))
            multiply_with(layer, partial(_product, (weight, scales)))
    if all(map(_has_fp8_mlp, model.decoder.layers)):
        fuse_swiglu(model, lambda joined: joined)  # `_product` applies it as it quantizes
    torch.cuda.empty_cache()


def _product(weight: fp8.Quantized, hidden: Tensor, bias: Tensor | None) -> Tensor:
    rows, gated = hidden.flatten(0, -2), hidden.shape[-1] > weight[0].shape[1]
    return fp8.linear(rows, weight, bias, gated=gated).unflatten(0, hidden.shape[:-1])


def _has_fp8_mlp(block: Any) -> bool:
    return hasattr(block.mlp, "linear_fc2") and block.mlp.linear_fc2.weight.dtype == fp8.FP8
