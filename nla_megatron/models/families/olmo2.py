"""OLMo 2: norms after each branch and none before, and one Q and one K norm across all heads."""

from functools import partial

import torch
from torch import Tensor, nn

from nla_megatron.compat.types import Config, LayerSubmodules
from nla_megatron.models.config_options import Options
from nla_megatron.models.families import llama, qwen3
from nla_megatron.models.family import TRANSFORMER_ENGINE, Family, Flags, LayerOptions

BLOCK = {ours: theirs for ours, theirs in qwen3.BLOCK.items() if "layer_norm_weight" not in ours}
BLOCK |= {
    "self_attn_bda.norm.weight": "post_attention_layernorm.weight",
    "mlp_bda.norm.weight": "post_feedforward_layernorm.weight",
}
REFUSES = {
    TRANSFORMER_ENGINE: f"{TRANSFORMER_ENGINE} is not supported for OLMo, because its layers "
    "start with a norm that OLMo lacks. Drop the flag."
}


def flags(config: Options) -> Flags:
    return llama.flags(config) | {"qk_layernorm": True}


class NormAcrossHeads(nn.Module):
    """RMSNorm over all heads together, of which each tensor-parallel rank holds some.

    Every rank has the whole weight. Megatron sums its gradient over them, as for any Q or K norm.
    """

    def __init__(self, heads: int, config: Config, hidden_size: int, eps: float) -> None:
        from megatron.core import parallel_state

        super().__init__()
        self.weight = nn.Parameter(torch.ones(heads * hidden_size, dtype=config.params_dtype))
        self._eps, self._group = eps, parallel_state.get_tensor_model_parallel_group()
        self._first_head = self._group.rank() * heads // self._group.size()

    def forward(self, heads: Tensor) -> Tensor:
        """`heads` is `[..., this rank's heads, channels]`."""
        from megatron.core import tensor_parallel

        values, group, (count, channels) = heads.float(), self._group, heads.shape[-2:]
        mean = values.square().mean((-2, -1), keepdim=True) / group.size()
        # The first sums over the ranks in the forward pass, and the second in the backward pass.
        mean = tensor_parallel.reduce_from_tensor_model_parallel_region(mean, group=group)
        mean = tensor_parallel.copy_to_tensor_model_parallel_region(mean, group=group)
        weight = self.weight.view(-1, channels).narrow(0, self._first_head, count)
        return (values * (mean + self._eps).rsqrt() * weight).to(heads.dtype)


def edit_block(block: LayerSubmodules, config: Config, number: int, options: LayerOptions) -> None:
    from megatron.core.transformer.identity_op import IdentityOp

    from nla_megatron.models.block_parts import normalize_branches

    normalize_branches(block, config)
    block.input_layernorm = block.pre_mlp_layernorm = IdentityOp
    block.self_attention.submodules.q_layernorm = partial(
        NormAcrossHeads, config.num_attention_heads
    )
    block.self_attention.submodules.k_layernorm = partial(NormAcrossHeads, config.num_query_groups)


FAMILY = Family(
    flags, llama.OUTER, BLOCK, ignored=llama.WINDOW_OPTIONS, edit_block=edit_block, refuses=REFUSES
)
