"""Layer specs: Transformer Engine's as they are, and the local one with what it lacks."""

import copy
from functools import partial

import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
)
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)
from torch import Tensor

from nla_megatron.compat.types import Config, ModelConfig
from nla_megatron.models.architecture import Traits
from nla_megatron.models.causal_attention import CausalAttention
from nla_megatron.models.families import FAMILIES
from nla_megatron.models.norm import Norm, StandaloneNorm


def gelu_tanh(values: Tensor) -> Tensor:
    return F.gelu(values, approximate="tanh")


def choose_activation(config: Config, traits: Traits) -> None:
    if traits.tanh_gelu:
        config.activation_func, config.bias_activation_fusion = gelu_tanh, False
    elif traits.relu:
        config.activation_func = F.relu


def choose_layers(model_config: ModelConfig, traits: Traits) -> None:
    """Give Megatron's model config the layers that its own flags cannot ask for."""
    config = model_config.transformer
    choose_activation(config, traits)
    local = config.transformer_impl == "local"
    if getattr(model_config, "hybrid_layer_pattern", None):
        if local and model_config.hybrid_stack_spec is None:
            model_config.hybrid_stack_spec = local_hybrid_spec(config)
    elif traits.layers:
        model_config.transformer_layer_spec = partial(decoder_spec, traits=traits)
    elif local and model_config.transformer_layer_spec is None:
        model_config.transformer_layer_spec = decoder_spec


def decoder_spec(
    model_config: ModelConfig, vp_stage: int | None = None, *, traits: Traits | None = None
) -> TransformerBlockSubmodules:
    """Return the blocks and final norm of a `GPTModel`'s pipeline stage."""
    config = model_config.transformer
    local = config.transformer_impl == "local"
    spec: TransformerBlockSubmodules = get_gpt_decoder_block_spec(
        config, use_transformer_engine=not local, vp_stage=vp_stage
    )
    if local:
        spec.layer_norm = StandaloneNorm
        for layer in spec.layer_specs:
            _complete(layer.submodules, config)
    if traits and traits.layers and (edit_block := FAMILIES[traits.layers].edit_block):
        spec.layer_specs = [copy.deepcopy(layer) for layer in spec.layer_specs]
        first = get_transformer_layer_offset(config, vp_stage)
        for number, layer in enumerate(spec.layer_specs, first):
            edit_block(layer.submodules, config, number, traits.layer_options)
    return spec


def local_hybrid_spec(config: Config) -> ModuleSpec:
    """Return a `HybridModel`'s attention, MLP and MoE layers. Megatron has them only on TE."""
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules

    def layer(*parts: str, experts: int | None = None) -> ModuleSpec:
        whole = get_gpt_layer_local_spec(experts, False, config.qk_layernorm).submodules
        _complete(whole, config)
        kept = (*parts, "sharded_state_dict_keys_map")
        half = TransformerLayerSubmodules(**{part: getattr(whole, part) for part in kept})
        return ModuleSpec(TransformerLayer, submodules=half)

    mlp = ("pre_mlp_layernorm", "mlp", "mlp_bda")
    submodules = HybridStackSubmodules(
        attention_layer=layer("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=layer(*mlp),
        moe_layer=layer(*mlp, experts=config.num_moe_experts),
        final_norm=StandaloneNorm,
    )
    return ModuleSpec(HybridStack, submodules=submodules)


def _complete(layer: TransformerLayerSubmodules, config: Config) -> None:
    layer.input_layernorm = layer.pre_mlp_layernorm = Norm
    if getattr(layer.mlp, "func", None) is MoELayer:
        # The map gives TE's name for a norm fused into the MLP, but TE fuses none into experts.
        layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        layer.pre_mlp_layernorm = StandaloneNorm
    attention: SelfAttentionSubmodules = layer.self_attention.submodules
    if CausalAttention.supports(config):
        attention.core_attention = CausalAttention
    if config.qk_layernorm and not config.qk_l2_norm:
        for name in ("q_layernorm", "k_layernorm", "kv_layernorm"):
            if getattr(attention, name, IdentityOp) is not IdentityOp:
                setattr(attention, name, StandaloneNorm)
