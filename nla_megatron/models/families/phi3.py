"""Phi-3 and Phi-4: a Llama that stores Q, K and V as one tensor, and gate and up as another."""

from nla_megatron.models.config_options import Options
from nla_megatron.models.families import llama
from nla_megatron.models.family import Family, Flags

BLOCK = llama.BLOCK | {
    "self_attention.linear_qkv.weight": "self_attn.qkv_proj.weight",
    "mlp.linear_fc1.weight": "mlp.gate_up_proj.weight",
}


def flags(config: Options) -> Flags:
    config["original_max_position_embeddings"]  # only LongRoPE reads it, and that is refused
    return llama.flags(config) | llama.one_window(config)


FAMILY = Family(flags, llama.OUTER, BLOCK, ignored=("layer_types",))
