"""One table for each Hugging Face family: its config as Megatron flags, and its tensors' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nla_megatron.errors import InputError
from nla_megatron.models.config_options import Options
from nla_megatron.models.rotary import with_rope

Flags = dict[str, Any]
"""Megatron's flags, under their names in `args`. Those with `nla_` are a model's `Traits`."""


@dataclass(frozen=True)
class Family:
    flags: Callable[[Options], Flags]
    outer: Mapping[str, str]
    """Megatron's name for a tensor outside the blocks, and Hugging Face's."""
    block: Mapping[str, str]
    """The same inside a block. Several names make one fused tensor."""
    block_prefix: str = "layers"
    base_prefix: str = "model."
    transposed: bool = False
    """Hugging Face keeps the blocks' matrices as `[in, out]`."""
    encoder_block: Mapping[str, str] = field(default_factory=dict)
    gated: "Family | None" = None
    """The family of those configs that gate their MLP, where its tensors have other names."""
    sparse_block: Mapping[str, str] = field(default_factory=dict)
    """In place of `block` where the MLP is a mixture of experts. `{}` is an expert's number."""
    ignored: tuple[str, ...] = ()
    """Options of other families, which this one's forward pass in transformers never reads."""


def _grouped_query(config: Options) -> Flags:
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


def _windows(config: Options) -> Flags:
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


def _one_window(config: Options) -> Flags:
    """Return the sliding window that all blocks share, if there is one."""
    return {"window_size": (window - 1, 0)} if (window := config["sliding_window"]) else {}


def _llama(config: Options) -> Flags:
    config.one_of("hidden_act", "silu")
    return with_rope(_grouped_query(config), config["rope_parameters"]) | {"swiglu": True}


def _mistral(config: Options) -> Flags:
    return _llama(config) | (_windows if config["layer_types"] else _one_window)(config)


def _qwen2(config: Options) -> Flags:
    return _llama(config) | _windows(config) | {"add_qkv_bias": True}


def _qwen3(config: Options) -> Flags:
    return _llama(config) | _windows(config) | {"qk_layernorm": True}


def _qwen3_moe(config: Options) -> Flags:
    dense, step = config["mlp_only_layers"], config["decoder_sparse_step"]
    blocks = range(config["num_hidden_layers"])
    experts = config["num_local_experts"] or config["num_experts"]
    chosen = config["num_experts_per_tok"]
    if step < 1 or not 0 < chosen <= (experts or 0):
        raise InputError(
            "num_experts_per_tok must be from 1 to num_experts, and decoder_sparse_step at least 1."
        )
    if chosen == 1:  # Megatron refuses a router that could not learn
        config.one_of("norm_topk_prob", False)
    return {
        **_llama(config),
        **_one_window(config),
        "qk_layernorm": True,
        "num_experts": experts,
        "moe_ffn_hidden_size": config["moe_intermediate_size"],
        "moe_router_topk": chosen,
        "moe_router_pre_softmax": not config["norm_topk_prob"],
        "moe_layer_freq": [int(n not in dense and (n + 1) % step == 0) for n in blocks],
    }


def _gemma(config: Options) -> Flags:
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    return {
        **_grouped_query(config),
        **_windows(config),
        "layernorm_zero_centered_gamma": True,
        "softmax_scale": config["query_pre_attn_scalar"] ** -0.5,
        "gated_linear_unit": True,
        "nla_tanh_gelu": True,
        "nla_embedding_scale": config["hidden_size"] ** 0.5,
    }


def _gemma2(config: Options) -> Flags:
    return with_rope(_gemma(config), config["rope_parameters"]) | {
        "attn_logit_softcapping": config["attn_logit_softcapping"],
        "nla_logit_cap": config["final_logit_softcapping"],
        "nla_branch_norms": True,
    }


def _gemma3(config: Options) -> Flags:
    full, sliding = (config["rope_parameters"][f"{n}_attention"] for n in ("full", "sliding"))
    # The sliding blocks' angles are derived from the full blocks'.
    return with_rope(_gemma(config), full, kinds=("default", "linear")) | {
        "qk_layernorm": True,
        "nla_gemma_sliding_rotary_base": with_rope({}, sliding, kinds=("default",))["rotary_base"],
    }


def _gpt2(config: Options) -> Flags:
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


def _t5(config: Options) -> Flags:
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


_OUTER = {
    "embedding.word_embeddings.weight": "embed_tokens.weight",
    "decoder.final_layernorm.weight": "norm.weight",
}
_LLAMA = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_qkv.weight": (
        "self_attn.q_proj.weight self_attn.k_proj.weight self_attn.v_proj.weight"
    ),
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.weight": "mlp.gate_proj.weight mlp.up_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}
_QWEN2 = _LLAMA | {
    "self_attention.linear_qkv.bias": (
        "self_attn.q_proj.bias self_attn.k_proj.bias self_attn.v_proj.bias"
    ),
}
_QWEN3 = _LLAMA | {
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
}
_QWEN3_SPARSE = {ours: theirs for ours, theirs in _QWEN3.items() if not ours.startswith("mlp.")} | {
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.experts.experts.linear_fc1.weight[{}]": (
        "mlp.experts.{}.gate_proj.weight mlp.experts.{}.up_proj.weight"
    ),
    "mlp.experts.experts.linear_fc2.weight[{}]": "mlp.experts.{}.down_proj.weight",
}
_GEMMA = {
    "self_attn_bda.norm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_feedforward_layernorm.weight",
    "mlp_bda.norm.weight": "post_feedforward_layernorm.weight",
}
_GPT2_OUTER = {
    "embedding.word_embeddings.weight": "wte.weight",
    "embedding.position_embeddings.weight": "wpe.weight",
    "decoder.final_layernorm.weight": "ln_f.weight",
    "decoder.final_layernorm.bias": "ln_f.bias",
}
_GPT2 = {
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
_T5_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
_T5_OUTER = {
    "embedding.word_embeddings.weight": "shared.weight",
    "encoder.final_layernorm.weight": "encoder.final_layer_norm.weight",
    "decoder.final_layernorm.weight": "decoder.final_layer_norm.weight",
    "encoder_relative_pos_emb.relative_attention_bias.weight": f"encoder.{_T5_BIAS}",
    "decoder_relative_pos_emb.relative_attention_bias.weight": f"decoder.{_T5_BIAS}",
}
_T5_SELF = {
    "self_attention.linear_qkv.layer_norm_weight": "layer.0.layer_norm.weight",
    "self_attention.linear_qkv.weight": " ".join(
        f"layer.0.SelfAttention.{part}.weight" for part in "qkv"
    ),
    "self_attention.linear_proj.weight": "layer.0.SelfAttention.o.weight",
}
_T5_CROSS = {
    "pre_cross_attn_layernorm.weight": "layer.1.layer_norm.weight",
    "cross_attention.linear_q.weight": "layer.1.EncDecAttention.q.weight",
    "cross_attention.linear_kv.weight": (
        "layer.1.EncDecAttention.k.weight layer.1.EncDecAttention.v.weight"
    ),
    "cross_attention.linear_proj.weight": "layer.1.EncDecAttention.o.weight",
}


def _t5_family(*inputs: str, gated: Family | None = None) -> Family:
    def mlp(at: str) -> dict[str, str]:
        return {
            "mlp.linear_fc1.layer_norm_weight": f"{at}.layer_norm.weight",
            "mlp.linear_fc1.weight": " ".join(f"{at}.DenseReluDense.{n}.weight" for n in inputs),
            "mlp.linear_fc2.weight": f"{at}.DenseReluDense.wo.weight",
        }

    encoder, decoder = _T5_SELF | mlp("layer.1"), _T5_SELF | _T5_CROSS | mlp("layer.2")
    return Family(_t5, _T5_OUTER, decoder, "decoder.block", "", encoder_block=encoder, gated=gated)


_WINDOWS = ("layer_types", "sliding_window")
FAMILIES = {
    "llama": Family(_llama, _OUTER, _LLAMA, ignored=_WINDOWS),
    "mistral": Family(_mistral, _OUTER, _LLAMA),
    "qwen2": Family(_qwen2, _OUTER, _QWEN2),
    "qwen3": Family(_qwen3, _OUTER, _QWEN3),
    "qwen3_moe": Family(
        _qwen3_moe, _OUTER, _QWEN3, sparse_block=_QWEN3_SPARSE, ignored=("layer_types",)
    ),
    "gemma2": Family(_gemma2, _OUTER, _LLAMA | _GEMMA, ignored=("hidden_act",)),
    "gemma3_text": Family(_gemma3, _OUTER, _QWEN3 | _GEMMA, ignored=("hidden_act",)),
    "gpt2": Family(
        _gpt2, _GPT2_OUTER, _GPT2, "h", "transformer.", transposed=True, ignored=_WINDOWS
    ),
    "t5": _t5_family("wi", gated=_t5_family("wi_0", "wi_1")),
}

_UNGATED = _LLAMA | {"mlp.linear_fc1.weight": "mlp.up_proj.weight"}
STAND_INS = {True: FAMILIES["llama"], False: Family(_llama, _OUTER, _UNGATED)}
"""They name the layers of a model that has no family, by whether its MLP is gated."""
