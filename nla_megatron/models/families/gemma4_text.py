"""Gemma 4. Its full blocks have wider heads than its windowed ones, and more differs by size.

The large ones use their full blocks' keys as values, and one has experts beside each MLP. In the
small ones, late blocks read earlier blocks' keys and values, and each block embeds the tokens anew.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from nla_megatron.compat.types import Config, LayerSubmodules, Model
from nla_megatron.errors import InputError
from nla_megatron.models.config_options import Options
from nla_megatron.models.families import gemma2, llama
from nla_megatron.models.family import TRANSFORMER_ENGINE, Family, Flags, LayerOptions, Names
from nla_megatron.models.gemma4_shape import BlockShape

QUERIES = {ours: theirs for ours, theirs in llama.BLOCK.items() if "qkv" not in ours} | {
    **gemma2.NORMS,
    "self_attention.linear_q.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_q.weight": "self_attn.q_proj.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "mlp_bda.scalar": "layer_scalar",
}
KEYS = {
    "self_attention.linear_k.weight": "self_attn.k_proj.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
}
VALUES = {"self_attention.linear_v.weight": "self_attn.v_proj.weight"}
TOKEN_INPUT = {
    "mlp_bda.token.gate.weight": "per_layer_input_gate.weight",
    "mlp_bda.token.out.weight": "per_layer_projection.weight",
    "mlp_bda.token.norm.weight": "post_per_layer_input_norm.weight",
}
BLOCK_EMBEDDINGS = {
    "block_embeddings.word_embeddings.weight": "embed_tokens_per_layer.weight",
    "block_embeddings.projection.weight": "per_layer_model_projection.weight",
    "block_embeddings.norm.weight": "per_layer_projection_norm.weight",
}
EXPERTS = {
    "before.weight": "pre_feedforward_layernorm_2.weight",
    "after.weight": "post_feedforward_layernorm_2.weight",
    "after_dense.weight": "post_feedforward_layernorm_1.weight",
    "router_norm.weight": "router.scale",
    "gains": "router.per_expert_scale",
    "moe.router.weight": "router.proj.weight",
    "moe.experts.experts.linear_fc1.weight[{}]": (
        "experts.{}.gate_proj.weight experts.{}.up_proj.weight"
    ),
    "moe.experts.experts.linear_fc2.weight[{}]": "experts.{}.down_proj.weight",
}
"""`{}` stands for an expert's number."""
REFUSES = {
    flag: f"{flag} is not supported for Gemma 4. Drop the flag."
    for flag in (TRANSFORMER_ENGINE, "--context-parallel-size")
}


def flags(config: Options) -> Flags:
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    config.one_of("use_bidirectional_attention", None, "vision")
    shapes, token_width = _shapes(config), config["hidden_size_per_layer_input"] or 0
    if config["vocab_size_per_layer_input"] != config["vocab_size"] and token_width:
        raise InputError("the option vocab_size_per_layer_input must equal vocab_size.")
    # These two flags only size the engine's pages, which must hold any block's keys.
    page_width = math.lcm(*(shape.kv_heads * shape.head_width for shape in shapes))
    kv_heads = min(shape.kv_heads for shape in shapes)
    owners = sum(shape.keys_from is None for shape in shapes)
    return {
        **llama.grouped_query(config),
        **llama.windows(config),
        **_expert_flags(config),
        "num_query_groups": kv_heads,
        "kv_channels": page_width // kv_heads,
        "position_embedding_type": "none",
        "hetereogenous_dist_checkpoint": True,
        "qk_layernorm": True,
        "gated_linear_unit": True,
        "nla_tanh_gelu": True,
        "nla_embedding_scale": config["hidden_size"] ** 0.5,
        "nla_logit_cap": config["final_logit_softcapping"],
        "nla_last_block_with_keys": owners - 1 if owners < len(shapes) else None,
        "nla_layer_options": {"shapes": list(map(asdict, shapes)), "token_width": token_width},
    }


def _shapes(config: Options) -> list[BlockShape]:
    kinds, borrowing = config["layer_types"], config["num_kv_shared_layers"] or 0
    owners = {kind: number for number, kind in enumerate(kinds[: len(kinds) - borrowing])}
    if owners.keys() != set(kinds):
        raise InputError("num_kv_shared_layers leaves some blocks no keys and values to read.")
    keys_are_values, wide_mlp = config["attention_k_eq_v"], config["use_double_wide_mlp"]
    # Later versions of transformers turn these two options into `per_layer_config`.
    full = {"head_dim": config["global_head_dim"]}
    if (heads := config["num_global_key_value_heads"]) and keys_are_values:
        full["num_key_value_heads"] = heads
    by_block = {int(number): own for number, own in (config["per_layer_config"] or {}).items()}

    def shape(number: int, kind: str) -> BlockShape:
        is_full, borrows = kind == "full_attention", number >= len(kinds) - borrowing
        own = Options(by_block.get(number, full if is_full else {}), "per_layer_config.")
        rope = Options(config["rope_parameters"][kind], "rope_parameters.")
        is_partial = rope.one_of("rope_type", "default", "proportional") == "proportional"
        found = BlockShape(
            head_width=own["head_dim"] or config["head_dim"],
            kv_heads=own["num_key_value_heads"] or config["num_key_value_heads"],
            rotary_base=rope["rope_theta"],
            rotated_share=(is_partial and rope["partial_rotary_factor"]) or 1.0,
            keys_are_values=bool(keys_are_values and is_full),
            keys_from=owners[kind] if borrows else None,
            mlp_width=config["intermediate_size"] * (2 if wide_mlp and borrows else 1),
        )
        own.refuse_the_rest(but=())
        rope.refuse_the_rest(but=())
        return found

    return [shape(number, kind) for number, kind in enumerate(kinds)]


def _expert_flags(config: Options) -> Flags:
    experts = {
        "num_experts": config["num_experts"],
        "moe_ffn_hidden_size": config["moe_intermediate_size"],
        "moe_router_topk": config["top_k_experts"],
    }
    return experts if config["enable_moe_block"] else {}


def shapes_of(flags: Flags) -> list[BlockShape]:
    return [BlockShape(**shape) for shape in flags["nla_layer_options"]["shapes"]]


def blocks(flags: Flags) -> list[Names]:
    common = QUERIES | (TOKEN_INPUT if flags["nla_layer_options"]["token_width"] else {})
    for expert in map(str, range(flags.get("num_experts") or 0)):
        for ours, theirs in EXPERTS.items():
            common[f"mlp_bda.sparse.{ours}".replace("{}", expert)] = theirs.replace("{}", expert)

    def own(shape: BlockShape) -> dict[str, str]:
        return (
            {} if shape.keys_from is not None else KEYS | ({} if shape.keys_are_values else VALUES)
        )

    return [common | own(shape) for shape in shapes_of(flags)[: flags["num_layers"]]]


def more_outer(flags: Flags) -> Names:
    return BLOCK_EMBEDDINGS if flags["nla_layer_options"]["token_width"] else {}


def linear_shapes(flags: Flags) -> dict[str, tuple[int, int]]:
    width, token_width = flags["hidden_size"], flags["nla_layer_options"]["token_width"]
    shapes = shapes_of(flags)
    found = {"per_layer_model_projection": (len(shapes) * token_width, width)}
    for number, shape in enumerate(shapes):
        queries, keys = (
            n * shape.head_width for n in (flags["num_attention_heads"], shape.kv_heads)
        )
        layers = {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (shape.mlp_width, width),
            "mlp.up_proj": (shape.mlp_width, width),
            "mlp.down_proj": (width, shape.mlp_width),
            "per_layer_input_gate": (token_width, width),
            "per_layer_projection": (width, token_width),
        }
        found |= {f"layers.{number}.{name}": size for name, size in layers.items()}
    return found


def edit_block(block: LayerSubmodules, config: Config, number: int, options: LayerOptions) -> None:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.spec_utils import ModuleSpec

    from nla_megatron.models.block_parts import normalize_branches
    from nla_megatron.models.gemma4_attention import Gemma4Attention
    from nla_megatron.models.gemma4_parts import BlockEnd
    from nla_megatron.models.norm import Norm

    shape, width = BlockShape(**options["shapes"][number]), options["token_width"]
    normalize_branches(block, config)
    block.self_attention = ModuleSpec(Gemma4Attention, {"shape": shape})
    dense = get_gpt_layer_local_spec().submodules  # experts come beside it, and not in its place
    block.mlp, block.pre_mlp_layernorm = partial(_mlp_of_width, dense.mlp, shape.mlp_width), Norm
    block.mlp_bda = ModuleSpec(BlockEnd, {"config": config, "number": number, "token_width": width})
    block.sharded_state_dict_keys_map = dense.sharded_state_dict_keys_map | {
        "input_layernorm.": "self_attention.linear_q.layer_norm_"
    }


def _mlp_of_width(build: Callable[..., Any], width: int, config: Config, **others: Any) -> Any:
    """Given a width of its own, Megatron's MLP still takes its second layer's from the config."""
    own: Config = copy.copy(config)
    own.ffn_hidden_size = width
    return build(config=own, **others)


def edit_model(model: Model, flags: Flags) -> None:
    """Join the parts that hand tensors to one another past the residual stream."""
    from nla_megatron.models.gemma4_parts import BlockEmbeddings

    config, layers, shapes = model.config, model.decoder.layers, shapes_of(flags)
    width = flags["nla_layer_options"]["token_width"]
    lenders = {
        n: s.keys_from for n, s in enumerate(shapes[: config.num_layers]) if s.keys_from is not None
    }
    is_split = config.pipeline_model_parallel_size > 1 or config.recompute_granularity == "full"
    if is_split and (width or lenders):
        raise InputError(
            "in this Gemma 4, blocks read the tokens or earlier blocks' keys, so they must run in "
            "one pass. Drop --pipeline-model-parallel-size and --recompute-granularity."
        )
    for number, lender in lenders.items():
        layers[number].self_attention.borrow_from(layers[lender].self_attention)
    for attention in {layers[lender].self_attention for lender in lenders.values()}:
        model.decoder.register_forward_hook(lambda *_, lent=attention: lent.forget())
    if width:
        table = BlockEmbeddings(
            config, model.vocab_size, len(shapes), width, model.pg_collection.tp
        )
        model.add_module("block_embeddings", table)

        def hand_out(embedding: Any, args: Any, given: dict[str, Any], embedded: Any) -> None:
            for layer, own in zip(layers, table(given["input_ids"], embedded), strict=False):
                layer.mlp_bda.token.receive(own)

        model.embedding.register_forward_hook(hand_out, with_kwargs=True)


def export_config(values: dict[str, Any], flags: Flags) -> None:
    """Write the form that the published configs have, which every version reads."""
    shapes, kinds = shapes_of(flags), values["layer_types"]
    reads_past_residual = (
        values.get("hidden_size_per_layer_input") or values["num_kv_shared_layers"]
    )
    if len(kinds) < len(shapes) and (kinds[-1] != "full_attention" or reads_past_residual):
        raise InputError(
            f"transformers has no config for the first {len(kinds)} blocks of this Gemma 4. Use "
            "the checkpoint as it is, or train a LoRA adapter, which can be exported."
        )
    by_kind = dict(zip(kinds, shapes, strict=False))
    values.pop("per_layer_config", None)
    values["global_head_dim"] = by_kind["full_attention"].head_width
    values["num_global_key_value_heads"] = by_kind["full_attention"].kv_heads


FAMILY = Family(
    flags,
    llama.OUTER,
    QUERIES | KEYS | VALUES,
    ignored=("expert_intermediate_size",),
    blocks=blocks,
    more_outer=more_outer,
    linear_shapes=linear_shapes,
    multimodal={"gemma4": "Gemma4ForCausalLM"},
    stacks_experts=True,
    in_version_4=False,
    export_config=export_config,
    edit_block=edit_block,
    edit_model=edit_model,
    refuses=REFUSES,
)
