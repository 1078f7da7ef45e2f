"""Llama and SmolLM2. Most other families start from these flags and names."""

from nla_megatron.errors import InputError
from nla_megatron.models.config_options import Options
from nla_megatron.models.family import Family, Flags
from nla_megatron.models.rotary import with_rope

OUTER = {
    "embedding.word_embeddings.weight": "embed_tokens.weight",
    "decoder.final_layernorm.weight": "norm.weight",
}
BLOCK = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_qkv.weight": (
        "self_attn.q_proj.weight self_attn.k_proj.weight self_attn.v_proj.weight"
    ),
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.weight": "mlp.gate_proj.weight mlp.up_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}
WINDOW_OPTIONS = ("layer_types", "sliding_window")


def flags(config: Options) -> Flags:
    config.one_of("hidden_act", "silu")
    config.one_of("partial_rotary_factor", None, 1)
    return with_rope(grouped_query(config), config["rope_parameters"]) | {"swiglu": True}


def grouped_query(config: Options) -> Flags:
    heads = config["num_attention_heads"]
    return {
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "num_attention_heads": heads,
        "group_query_attention": True,
        "num_query_groups": config["num_key_value_heads"],
        "kv_channels": config["head_dim"] or config["hidden_size"] // heads,
        "max_position_embeddings": config["max_position_embeddings"],
        "normalization": "RMSNorm",
        "layernorm_epsilon": config["rms_norm_eps"],
        "add_bias_linear": False,
    }


def windows(config: Options) -> Flags:
    """Return the sliding window of the blocks that `layer_types` gives one."""
    kinds, window = config["layer_types"], config["sliding_window"]
    for kind in kinds:
        Options({"layer_types": kind}).one_of("layer_types", "full_attention", "sliding_attention")
    if "sliding_attention" not in kinds:
        return {}
    if not window:
        raise InputError(
            "layer_types has sliding_attention, but there is no window. Set sliding_window, and "
            "for Qwen use_sliding_window."
        )
    sliding = [int(kind == "sliding_attention") for kind in kinds]
    return {"window_size": (window - 1, 0), "window_attn_skip_freq": sliding}


def one_window(config: Options) -> Flags:
    """Return the sliding window that all blocks share, if there is one."""
    return {"window_size": (window - 1, 0)} if (window := config["sliding_window"]) else {}


FAMILY = Family(flags, OUTER, BLOCK, ignored=WINDOW_OPTIONS)
