"""Seams for faster forms of two steps of a layer. They touch one model or context, not a class."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def fuse_rope(context: Any, model: Any, rotate: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    """Call `rotate(heads, angles, positions)` for queries and keys, if RoPE is plain."""
    config = model.config
    unusual = config.rotary_interleaved or config.multi_latent_attention
    if model.position_embedding_type != "rope" or unusual:
        return

    def apply(heads: Tensor, angles: Tensor, *args: Any, mscale: float = 1.0) -> Tensor:
        assert mscale == 1, "only YaRN scales its rotation"
        rotate(heads.squeeze(1), angles, context.gpu_view.token_to_position_in_request)
        return heads

    context.apply_rotary_emb_query = context.apply_rotary_emb_key = apply


def fuse_swiglu(model: Any, swiglu: Callable[[Tensor], Tensor]) -> None:
    """Call `swiglu` between the two projections of each dense MLP, if it is a plain SwiGLU."""
    from megatron.core.transformer.mlp import MLP

    config = model.config
    clamps = config.activation_func_clamp_value or config.activation_func_tanh_clamp_scale
    unusual = clamps or config.add_bias_linear or config.glu_linear_offset or config.num_moe_experts
    if config.activation_func is not F.silu or not config.gated_linear_unit or unusual:
        return

    def forward(mlp: Any, hidden: Tensor, **unused: Any) -> Any:
        return mlp.linear_fc2(swiglu(mlp.linear_fc1(hidden)[0]))

    for module in model.modules():
        if type(module) is MLP:
            module.forward = partial(forward, module)
