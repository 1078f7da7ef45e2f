"""What Gemma's blocks have that Megatron's lack: norms after each branch, and a second RoPE."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn

from nla_megatron.compat.version import attention_cap
from nla_megatron.models.causal_attention import CausalAttention
from nla_megatron.models.norm import Norm


def gemma_block(layer: ModuleSpec, config: Any, sliding_rope_ratio: Tensor | None) -> ModuleSpec:
    """Return the spec `layer`, turned into Gemma's."""
    layer = copy.deepcopy(layer)
    parts = layer.submodules
    parts.self_attn_bda = parts.mlp_bda = ModuleSpec(NormThenAdd, params={"config": config})
    if sliding_rope_ratio is not None:
        parts.self_attention.module = TwoRopeAttention
        parts.self_attention.params["sliding_rope_ratio"] = sliding_rope_ratio
    if attention_cap(config):  # which Transformer Engine's attention lacks
        parts.self_attention.submodules.core_attention = CausalAttention
    return layer


class NormThenAdd(nn.Module):
    """Stands in for Megatron's bias-dropout-add, and normalises the branch first."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.norm = Norm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        add = get_bias_dropout_add(training, fused)
        return lambda branch, *rest: add((self.norm(branch[0]), None), *rest)


class TwoRopeAttention(SelfAttention):
    """Sliding-window layers turn by other angles than the full layers' table holds.

    An angle is a position times a frequency, so scaling the table by the ratio of the
    frequencies serves every layout of positions: packed, context-parallel or paged.
    """

    def __init__(self, *args: Any, sliding_rope_ratio: Tensor, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.config
        if is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, self.layer_number
        ):
            # Not a buffer, which casting the model to bf16 would round.
            self.ratio = sliding_rope_ratio.to(torch.cuda.current_device())
            self.register_forward_pre_hook(self._turn, with_kwargs=True)

    def _turn(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"rotary_pos_emb": kwargs["rotary_pos_emb"] * self.ratio}
