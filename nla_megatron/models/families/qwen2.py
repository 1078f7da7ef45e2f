"""Qwen2 and Qwen2.5: a Llama with biases on Q, K and V."""

from nla_megatron.models.config_options import Options
from nla_megatron.models.families import llama
from nla_megatron.models.family import Family, Flags

BLOCK = llama.BLOCK | {
    "self_attention.linear_qkv.bias": (
        "self_attn.q_proj.bias self_attn.k_proj.bias self_attn.v_proj.bias"
    ),
}


def flags(config: Options) -> Flags:
    return llama.flags(config) | llama.windows(config) | {"add_qkv_bias": True}


FAMILY = Family(flags, llama.OUTER, BLOCK)
