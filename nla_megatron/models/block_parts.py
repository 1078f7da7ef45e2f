"""Parts that Megatron's blocks lack, and that several families put into theirs."""

from collections.abc import Callable
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn

from nla_megatron.compat.devices import device
from nla_megatron.compat.types import Config, LayerSubmodules, Model
from nla_megatron.models.norm import Norm


def normalize_branches(block: LayerSubmodules, config: Config) -> None:
    """Put a norm on the outputs of attention and of the MLP, before they join the residual."""
    block.self_attn_bda = block.mlp_bda = ModuleSpec(NormThenAdd, params={"config": config})


class NormThenAdd(nn.Module):
    """Stands in for Megatron's bias-dropout-add, and normalises the branch first."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.norm = Norm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        add = get_bias_dropout_add(training, fused)
        return lambda branch, *rest: add((self.norm(branch[0]), None), *rest)


def windowed_attentions(model: Model) -> list[SelfAttention]:
    window, pattern = model.config.window_size, model.config.window_attn_skip_freq
    return [
        block.self_attention
        for block in model.decoder.layers
        if is_layer_window_attention(window, pattern, block.layer_number)
    ]


def scale_angles(attention: SelfAttention, ratio: Tensor) -> None:
    """Give one block a RoPE whose frequencies are `ratio` `[d / 2]` times the model's.

    An angle is a position times a frequency, so scaling the model's table of angles works for
    every layout of positions: packed, context-parallel or paged.
    """
    ratio = ratio.repeat(2).float().to(device())  # not a buffer, which bf16 would round

    def scale(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"rotary_pos_emb": kwargs["rotary_pos_emb"] * ratio}

    attention.register_forward_pre_hook(scale, with_kwargs=True)
