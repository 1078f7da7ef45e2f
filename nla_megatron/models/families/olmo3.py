"""OLMo 3: OLMo 2 with windowed blocks, whose RoPE is plain where the full blocks' has YaRN."""

from typing import Any

import torch

from nla_megatron.compat.types import Model
from nla_megatron.models.config_options import Options
from nla_megatron.models.families import llama, olmo2
from nla_megatron.models.family import Family, Flags
from nla_megatron.models.rotary import with_rope

_USUAL_BASE = 500_000


def flags(config: Options) -> Flags:
    config.one_of("hidden_act", "silu")
    ropes = config["rope_parameters"]
    # Early versions of transformers 5 have one entry, and wrongly use its YaRN in all blocks.
    full, sliding = (ropes.get(f"{kind}_attention", ropes) for kind in ("full", "sliding"))
    found = with_rope(llama.grouped_query(config), full, kinds=("default", "yarn"))
    base = (
        sliding["rope_theta"]
        if sliding is full
        else with_rope({}, sliding, ["default"])["rotary_base"]
    )
    options = {"sliding_rotary_base": base}
    return (
        found
        | llama.windows(config)
        | {"swiglu": True, "qk_layernorm": True, "nla_layer_options": options}
    )


def edit_model(model: Model, flags: Flags) -> None:
    """The model's flags describe the full blocks. Undo their RoPE and scale in the others."""
    from nla_megatron.models.block_parts import scale_angles, windowed_attentions

    channels, base = model.config.kv_channels, flags["nla_layer_options"]["sliding_rotary_base"]
    wanted = base ** -(torch.arange(0, channels, 2, dtype=torch.float64) / channels)
    table = model.rotary_pos_emb.get_emb(2)  # the angles at position 1 are the frequencies
    table = table[0] if isinstance(table, tuple) else table
    ratio = wanted / table[1].flatten()[: channels // 2].cpu()
    rescale = channels**-0.5 / (flags.get("softmax_scale") or channels**-0.5)
    for attention in windowed_attentions(model):
        scale_angles(attention, ratio)
        attention.q_layernorm.register_forward_hook(lambda _, inputs, queries: queries * rescale)


def export_config(values: dict[str, Any], flags: Flags) -> None:
    """From version 4's `rope_theta`, version 5 sets only the full blocks' base."""
    if (base := flags["nla_layer_options"]["sliding_rotary_base"]) != _USUAL_BASE:
        values["rope_parameters"] = {
            "full_attention": {"rope_type": "default", "rope_theta": values["rope_theta"]},
            "sliding_attention": {"rope_type": "default", "rope_theta": base},
        }


FAMILY = Family(
    flags,
    llama.OUTER,
    olmo2.BLOCK,
    export_config=export_config,
    edit_block=olmo2.edit_block,
    edit_model=edit_model,
    refuses=olmo2.REFUSES,
)
