"""T5 and Flan-T5. They can only be verbalizers. `models/t5_model.py` builds them."""

from typing import Any

from nla_megatron.models.config_options import Options
from nla_megatron.models.family import TRANSFORMER_ENGINE, Family, Flags

BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
OUTER = {
    "embedding.word_embeddings.weight": "shared.weight",
    "encoder.final_layernorm.weight": "encoder.final_layer_norm.weight",
    "decoder.final_layernorm.weight": "decoder.final_layer_norm.weight",
    "encoder_relative_pos_emb.relative_attention_bias.weight": f"encoder.{BIAS}",
    "decoder_relative_pos_emb.relative_attention_bias.weight": f"decoder.{BIAS}",
}
SELF = {
    "self_attention.linear_qkv.layer_norm_weight": "layer.0.layer_norm.weight",
    "self_attention.linear_qkv.weight": " ".join(
        f"layer.0.SelfAttention.{part}.weight" for part in "qkv"
    ),
    "self_attention.linear_proj.weight": "layer.0.SelfAttention.o.weight",
}
CROSS = {
    "pre_cross_attn_layernorm.weight": "layer.1.layer_norm.weight",
    "cross_attention.linear_q.weight": "layer.1.EncDecAttention.q.weight",
    "cross_attention.linear_kv.weight": (
        "layer.1.EncDecAttention.k.weight layer.1.EncDecAttention.v.weight"
    ),
    "cross_attention.linear_proj.weight": "layer.1.EncDecAttention.o.weight",
}

_LAYOUTS = ("--pipeline-model-parallel-size", "--sequence-parallel", TRANSFORMER_ENGINE)
REFUSES = {
    "extract": "an encoder-decoder can only be a verbalizer. Extract and reconstruct with a "
    "decoder-only model.",
    "train": "{model} is an encoder-decoder model. Training takes decoder-only ones.",
    "rl": "{model} is an encoder-decoder. RL takes decoder-only models.",
    "serve": "{model} is an encoder-decoder, which Megatron's server cannot run. Use "
    "`nla-megatron generate`, `nla-megatron explain` or Verbalizer.",
} | {
    flag: f"{flag} is not supported for an encoder-decoder model. Drop it: such a model takes "
    "--tensor-model-parallel-size."
    for flag in _LAYOUTS
}


def flags(config: Options) -> Flags:
    activation = config.one_of("dense_act_fn", "relu", "gelu_new")
    config.one_of("is_encoder_decoder", True)
    start, ends = config["decoder_start_token_id"], config["eos_token_id"]
    return {
        "num_layers": config["num_layers"],
        "decoder_num_layers": config["num_decoder_layers"],
        "hidden_size": config["d_model"],
        "ffn_hidden_size": config["d_ff"],
        "num_attention_heads": config["num_heads"],
        "kv_channels": config["d_kv"],
        "max_position_embeddings": config["n_positions"] or 512,
        "position_embedding_type": "relative",
        "relative_attention_num_buckets": config["relative_attention_num_buckets"],
        "relative_attention_max_distance": config["relative_attention_max_distance"],
        "normalization": "RMSNorm",
        "layernorm_epsilon": config["layer_norm_epsilon"],
        "add_bias_linear": False,
        "softmax_scale": 1.0,
        "gated_linear_unit": config["is_gated_act"],
        "nla_relu" if activation == "relu" else "nla_tanh_gelu": True,
        "nla_output_scale": config["d_model"] ** -0.5 if config["scale_decoder_outputs"] else None,
        "nla_start_token_id": (config["pad_token_id"] or 0) if start is None else start,
        "nla_end_token_ids": [ends] if isinstance(ends, int) else ends or [],
    }


def export_config(values: dict[str, Any], flags: Flags) -> None:
    # For version 4, a T5 scales its output if, and only if, its head is tied.
    is_scaled = "nla_output_scale" in flags
    values["tie_word_embeddings"] = values["scale_decoder_outputs"] = is_scaled
    values["decoder_start_token_id"] = flags["nla_start_token_id"]


def _family(*inputs: str, gated: Family | None = None) -> Family:
    def mlp(at: str) -> dict[str, str]:
        return {
            "mlp.linear_fc1.layer_norm_weight": f"{at}.layer_norm.weight",
            "mlp.linear_fc1.weight": " ".join(f"{at}.DenseReluDense.{n}.weight" for n in inputs),
            "mlp.linear_fc2.weight": f"{at}.DenseReluDense.wo.weight",
        }

    encoder, decoder = SELF | mlp("layer.1"), SELF | CROSS | mlp("layer.2")
    return Family(
        flags,
        OUTER,
        decoder,
        encoder_block=encoder,
        gated=gated,
        block_prefix="decoder.block",
        base_prefix="",
        export_config=export_config,
        refuses=REFUSES,
    )


FAMILY = _family("wi", gated=_family("wi_0", "wi_1"))
