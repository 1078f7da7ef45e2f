"""Qwen3.5 to 3.8: most blocks are Gated DeltaNet, and the others' attention has an output gate."""

from nla_megatron.compat.types import Config, LayerSubmodules
from nla_megatron.errors import InputError
from nla_megatron.models.config_options import Options
from nla_megatron.models.families import llama, qwen3
from nla_megatron.models.family import TRANSFORMER_ENGINE, Family, Flags, LayerOptions, Names
from nla_megatron.models.rotary import with_rope

DELTA_NET = {
    "self_attention.in_proj.layer_norm_weight": "input_layernorm.weight",
    "self_attention.in_proj.weight": " ".join(
        f"linear_attn.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a")
    ),
    "self_attention.conv1d": "linear_attn.conv1d.weight",
    "self_attention.A_log": "linear_attn.A_log",
    "self_attention.dt_bias": "linear_attn.dt_bias",
    "self_attention.out_norm": "linear_attn.norm.weight",
    "self_attention.out_proj.weight": "linear_attn.out_proj.weight",
}
IGNORED = """full_attention_interval mamba_ssm_dtype mlp_only_layers mtp_num_hidden_layers
mtp_use_dedicated_embeddings partial_rotary_factor""".split()
REFUSES = {
    TRANSFORMER_ENGINE: f"{TRANSFORMER_ENGINE} is not supported for Qwen3.5. Drop the flag.",
    "--context-parallel-size": "--context-parallel-size is not supported for Qwen3.5, whose "
    "blocks read each row from start to end. Drop the flag.",
}
_SHAPE = "conv_kernel_dim key_head_dim value_head_dim num_key_heads num_value_heads".split()


def flags(config: Options) -> Flags:
    config.one_of("hidden_act", "silu")
    config.one_of("attn_output_gate", None, True)
    config.one_of("output_gate_type", None, "swish", "silu")
    kinds = config["layer_types"]
    for kind in kinds:
        Options({"layer_types": kind}).one_of("layer_types", "full_attention", "linear_attention")
    shape = {f"linear_{name}": config[f"linear_{name}"] for name in _SHAPE}
    if shape["linear_num_value_heads"] % shape["linear_num_key_heads"]:
        raise InputError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    # M-RoPE gives each axis of an image some of the angles. In text, all axes count the tokens.
    rope = {name: x for name, x in config["rope_parameters"].items() if "mrope" not in name}
    rotated = rope.pop("partial_rotary_factor", 1.0)
    return {
        **with_rope(llama.grouped_query(config), rope, kinds=("default",)),
        **shape,
        "linear_attention_freq": [int(kind == "linear_attention") for kind in kinds],
        "rotary_percent": rotated,
        "attention_output_gate": True,
        "qk_layernorm": True,
        "layernorm_zero_centered_gamma": True,
        "swiglu": True,
    }


def with_delta_nets(tables: list[Names], flags: Flags) -> list[Names]:
    """Return each block's tensors, given those that it would have with attention."""
    return [
        {ours: table[ours] for ours in table if not ours.startswith("self_attention.")} | DELTA_NET
        if is_linear
        else table
        for table, is_linear in zip(tables, flags["linear_attention_freq"], strict=True)
    ]


def blocks(flags: Flags) -> list[Names]:
    return with_delta_nets([qwen3.BLOCK] * flags["num_layers"], flags)


def edit_block(block: LayerSubmodules, config: Config, number: int, options: LayerOptions) -> None:
    from megatron.core.transformer.spec_utils import ModuleSpec

    from nla_megatron.models.delta_net import GatedDeltaNet

    if config.linear_attention_freq[number]:
        block.self_attention = ModuleSpec(GatedDeltaNet)
        block.sharded_state_dict_keys_map["input_layernorm."] = "self_attention.in_proj.layer_norm_"


FAMILY = Family(
    flags,
    llama.OUTER,
    qwen3.BLOCK,
    ignored=tuple(IGNORED),
    blocks=blocks,
    multimodal={"qwen3_5": "Qwen3_5ForCausalLM"},
    in_version_4=False,
    edit_block=edit_block,
    refuses=REFUSES,
)
