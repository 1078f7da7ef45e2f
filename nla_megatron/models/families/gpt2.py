"""GPT-2: learned positions, LayerNorm, and biases everywhere."""

from nla_megatron.models.config_options import Options
from nla_megatron.models.families import llama
from nla_megatron.models.family import Family, Flags

OUTER = {
    "embedding.word_embeddings.weight": "wte.weight",
    "embedding.position_embeddings.weight": "wpe.weight",
    "decoder.final_layernorm.weight": "ln_f.weight",
    "decoder.final_layernorm.bias": "ln_f.bias",
}
BLOCK = {
    ours + kind: theirs + kind
    for kind in ("weight", "bias")
    for ours, theirs in {
        "self_attention.linear_qkv.layer_norm_": "ln_1.",
        "self_attention.linear_qkv.": "attn.c_attn.",
        "self_attention.linear_proj.": "attn.c_proj.",
        "mlp.linear_fc1.layer_norm_": "ln_2.",
        "mlp.linear_fc1.": "mlp.c_fc.",
        "mlp.linear_fc2.": "mlp.c_proj.",
    }.items()
}


def flags(config: Options) -> Flags:
    config.one_of("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.one_of("scale_attn_weights", True)
    return {
        "num_layers": config["n_layer"],
        "hidden_size": config["n_embd"],
        "ffn_hidden_size": config["n_inner"] or 4 * config["n_embd"],
        "num_attention_heads": config["n_head"],
        "max_position_embeddings": config["n_positions"],
        "position_embedding_type": "learned_absolute",
        "layernorm_epsilon": config["layer_norm_epsilon"],
        "nla_tanh_gelu": True,
    }


FAMILY = Family(
    flags,
    OUTER,
    BLOCK,
    ignored=llama.WINDOW_OPTIONS,
    block_prefix="h",
    base_prefix="transformer.",
    transposed=True,
)
