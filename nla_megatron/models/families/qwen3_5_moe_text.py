"""Qwen3.5 with experts in every block, beside one that all tokens share through a gate."""

from dataclasses import replace

from nla_megatron.models.config_options import Options
from nla_megatron.models.families import qwen3_5_text, qwen3_moe
from nla_megatron.models.family import Flags, Names

SHARED_EXPERT = {
    "mlp.shared_experts.linear_fc1.weight": (
        "mlp.shared_expert.gate_proj.weight mlp.shared_expert.up_proj.weight"
    ),
    "mlp.shared_experts.linear_fc2.weight": "mlp.shared_expert.down_proj.weight",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}


def flags(config: Options) -> Flags:
    experts = qwen3_moe.expert_flags(config, normalizes=True)
    return {
        **qwen3_5_text.flags(config),
        **experts,
        "ffn_hidden_size": experts["moe_ffn_hidden_size"],  # Megatron wants one, and uses none
        "moe_layer_freq": [1] * config["num_hidden_layers"],
        "moe_shared_expert_intermediate_size": config["shared_expert_intermediate_size"],
        "moe_shared_expert_gate": True,
    }


def blocks(flags: Flags) -> list[Names]:
    sparse: list[Names] = [{**table, **SHARED_EXPERT} for table in qwen3_moe.blocks(flags)]
    return qwen3_5_text.with_delta_nets(sparse, flags)


FAMILY = replace(
    qwen3_5_text.FAMILY,
    flags=flags,
    blocks=blocks,
    multimodal={"qwen3_5_moe": "Qwen3_5MoeForCausalLM"},
)
