"""Qwen3 with a mixture of experts in place of some or all of its MLPs."""

from typing import Any

from nla_megatron.errors import InputError
from nla_megatron.models.config_options import Options
from nla_megatron.models.families import llama, qwen3
from nla_megatron.models.family import Family, Flags, Names

SPARSE = {ours: theirs for ours, theirs in qwen3.BLOCK.items() if not ours.startswith("mlp.")} | {
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.experts.experts.linear_fc1.weight[{}]": (
        "mlp.experts.{}.gate_proj.weight mlp.experts.{}.up_proj.weight"
    ),
    "mlp.experts.experts.linear_fc2.weight[{}]": "mlp.experts.{}.down_proj.weight",
}
"""`{}` stands for an expert's number."""


def flags(config: Options) -> Flags:
    dense, step = config["mlp_only_layers"], config["decoder_sparse_step"]
    if step < 1:
        raise InputError("decoder_sparse_step must be at least 1.")
    blocks = range(config["num_hidden_layers"])
    return {
        **llama.flags(config),
        **llama.one_window(config),
        **expert_flags(config, normalizes=config["norm_topk_prob"]),
        "qk_layernorm": True,
        "moe_layer_freq": [int(n not in dense and (n + 1) % step == 0) for n in blocks],
    }


def expert_flags(config: Options, *, normalizes: bool) -> Flags:
    """`normalizes` says whether the chosen experts' weights are scaled to a sum of 1."""
    experts = config["num_local_experts"] or config["num_experts"]
    chosen = config["num_experts_per_tok"]
    if not 0 < chosen <= (experts or 0):
        raise InputError("num_experts_per_tok must be from 1 to num_experts.")
    if chosen == 1 and normalizes:  # Megatron refuses a router that could not learn
        raise InputError("the option norm_topk_prob is not supported with one expert a token.")
    return {
        "num_experts": experts,
        "moe_ffn_hidden_size": config["moe_intermediate_size"],
        "moe_router_topk": chosen,
        "moe_router_pre_softmax": not normalizes,
    }


def blocks(flags: Flags) -> list[Names]:
    sparse = {
        ours.replace("{}", expert): theirs.replace("{}", expert)
        for expert in map(str, range(flags["num_experts"]))
        for ours, theirs in SPARSE.items()
    }
    return [sparse if is_sparse else qwen3.BLOCK for is_sparse in flags["moe_layer_freq"]]


def export_config(values: dict[str, Any], flags: Flags) -> None:
    if experts := values.pop("num_local_experts", None):
        values["num_experts"] = experts
    if dense := values.get("mlp_only_layers"):
        values["mlp_only_layers"] = [block for block in dense if block < flags["num_layers"]]


FAMILY = Family(
    flags,
    llama.OUTER,
    qwen3.BLOCK,
    ignored=("layer_types", *qwen3.IGNORED),
    blocks=blocks,
    export_config=export_config,
)
