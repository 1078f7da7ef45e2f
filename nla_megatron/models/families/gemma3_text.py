"""Gemma 3: Gemma 2 with Qwen3's norms in place of caps, and another RoPE in windowed blocks."""

from typing import Any

import torch

from nla_megatron.compat.types import Model
from nla_megatron.models.config_options import Options
from nla_megatron.models.families import gemma2, llama, qwen3
from nla_megatron.models.family import Family, Flags
from nla_megatron.models.rotary import with_rope


def flags(config: Options) -> Flags:
    full, sliding = (config["rope_parameters"][f"{n}_attention"] for n in ("full", "sliding"))
    base = with_rope({}, sliding, kinds=("default",))["rotary_base"]
    return with_rope(gemma2.shared_flags(config), full, kinds=("default", "linear")) | {
        "qk_layernorm": True,
        "nla_layer_options": {"sliding_rotary_base": base},
    }


def edit_model(model: Model, flags: Flags) -> None:
    """Derive the windowed blocks' angles from the full blocks', which are the model's own."""
    from nla_megatron.models.block_parts import scale_angles, windowed_attentions

    channels = model.config.kv_channels
    bases = flags["rotary_base"] / flags["nla_layer_options"]["sliding_rotary_base"]
    ratio = bases ** (torch.arange(0, channels, 2, dtype=torch.float64) / channels)
    for attention in windowed_attentions(model):
        scale_angles(attention, ratio * (flags.get("rotary_seq_len_interpolation_factor") or 1))


def export_config(values: dict[str, Any], flags: Flags) -> None:
    values["rope_local_base_freq"] = flags["nla_layer_options"]["sliding_rotary_base"]


FAMILY = Family(
    flags,
    llama.OUTER,
    qwen3.BLOCK | gemma2.NORMS,
    ignored=("hidden_act",),
    multimodal={"gemma3": "Gemma3ForCausalLM"},
    export_config=export_config,
    edit_block=gemma2.edit_block,
    edit_model=edit_model,
)
