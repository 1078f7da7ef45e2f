"""Qwen3: a Llama with a norm on each head's queries and keys."""

from nla_megatron.models.config_options import Options
from nla_megatron.models.families import llama
from nla_megatron.models.family import Family, Flags

BLOCK = llama.BLOCK | {
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
}
IGNORED = ("use_qk_norm", "qkv_bias", "shared_expert_intermediate_size")


def flags(config: Options) -> Flags:
    return llama.flags(config) | llama.windows(config) | {"qk_layernorm": True}


FAMILY = Family(flags, llama.OUTER, BLOCK, ignored=IGNORED)
