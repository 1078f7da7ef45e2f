"""Gemma 2: a norm after each branch, and soft caps on attention and on the logits."""

from typing import Any

from nla_megatron.compat.types import Config, LayerSubmodules
from nla_megatron.compat.version import attention_cap
from nla_megatron.models.config_options import Options
from nla_megatron.models.families import llama
from nla_megatron.models.family import Family, Flags, LayerOptions
from nla_megatron.models.rotary import with_rope

NORMS = {
    "self_attn_bda.norm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_feedforward_layernorm.weight",
    "mlp_bda.norm.weight": "post_feedforward_layernorm.weight",
}


def shared_flags(config: Options) -> Flags:
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    return {
        **llama.grouped_query(config),
        **llama.windows(config),
        "layernorm_zero_centered_gamma": True,
        "softmax_scale": config["query_pre_attn_scalar"] ** -0.5,
        "gated_linear_unit": True,
        "nla_tanh_gelu": True,
        "nla_embedding_scale": config["hidden_size"] ** 0.5,
    }


def flags(config: Options) -> Flags:
    return with_rope(shared_flags(config), config["rope_parameters"]) | {
        "attn_logit_softcapping": config["attn_logit_softcapping"],
        "nla_logit_cap": config["final_logit_softcapping"],
    }


def edit_block(block: LayerSubmodules, config: Config, number: int, options: LayerOptions) -> None:
    from nla_megatron.models.block_parts import normalize_branches
    from nla_megatron.models.causal_attention import CausalAttention

    normalize_branches(block, config)
    if attention_cap(config):  # which Transformer Engine's attention lacks
        block.self_attention.submodules.core_attention = CausalAttention


def export_config(values: dict[str, Any], flags: Flags) -> None:
    if flags["attn_logit_softcapping"]:
        values["_attn_implementation"] = "eager"  # version 4's default leaves the cap out


FAMILY = Family(
    flags,
    llama.OUTER,
    llama.BLOCK | NORMS,
    ignored=("hidden_act",),
    export_config=export_config,
    edit_block=edit_block,
)
