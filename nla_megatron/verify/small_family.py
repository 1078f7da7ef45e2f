"""A small model of the family that `--nla-hf-model` names, where that has layers of its own."""

import copy
from argparse import Namespace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from nla_megatron.console import say
from nla_megatron.data.hub import download
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.families import FAMILIES
from nla_megatron.models.megatron_args import fit_to_architecture
from nla_megatron.runtime.ranks import by_first_rank, join_ranks
from nla_megatron.weights.hugging_face_folder import read_config
from nla_megatron.weights.model_source import open_model

type Values = dict[str, Any]
"""Of a Hugging Face config."""


def own_layers_of(name: str | None) -> Values | None:
    """Return a model's config, if Megatron's flags cannot describe its layers."""
    if not name:
        return None
    join_ranks()
    return by_first_rank(lambda: _config_with_own_layers(name))  # so that all build the same


def _config_with_own_layers(name: str) -> Values | None:
    try:
        folder: Path | None = Path(name) if Path(name).is_dir() else download(name, weights=False)
        if not (folder and (folder / "config.json").is_file()):  # an adapter, or a checkpoint
            folder = open_model(name).root.hf_folder
        values = read_config(folder).to_dict() if folder else None
    except InputError as error:
        say(f"warning: verify cannot tell which layers the model has, and uses plain ones: {error}")
        return None
    if values is None:
        return None
    family = FAMILIES.get(values["model_type"])
    return values if family and (family.edit_block or family.edit_model) else None


def take_family(args: Namespace, real: Values) -> Architecture:
    """Give the problem that `args` has been sized for the family's layers."""
    architecture = Architecture.from_hugging_face(_shrunk(real, args))
    fit_to_architecture(args, architecture, f"a small {real['model_type']}")
    return architecture


def _shrunk(real: Values, args: Namespace) -> Values:
    """Every option that the real model has on stays on, and every kind of block stays."""
    heads, blocks = args.num_attention_heads, args.num_layers
    experts = 2 * max(args.expert_model_parallel_size, 2)
    sizes = {
        "num_hidden_layers": blocks,
        "hidden_size": args.hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "num_global_key_value_heads": heads // 4,
        "head_dim": 16,
        "global_head_dim": 32,
        "query_pre_attn_scalar": 16,
        "sliding_window": args.seq_length // 3,
        "linear_num_key_heads": heads // 2,
        "linear_num_value_heads": heads,
        "hidden_size_per_layer_input": 8,
        "num_experts": experts,
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
        **dict.fromkeys(["num_experts_per_tok", "top_k_experts"], 2),
        **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], args.vocab_size),
        **{name: args.ffn_hidden_size for name in real if name.endswith("intermediate_size")},
    }
    small = copy.deepcopy(real) | {name: size for name, size in sizes.items() if real.get(name)}
    if kinds := list(dict.fromkeys(real.get("layer_types") or ())):
        small["layer_types"] = list(islice(cycle(kinds), blocks))
    if real.get("num_kv_shared_layers"):
        small["num_kv_shared_layers"] = min(len(kinds), blocks - len(kinds))
    if real.get("per_layer_config"):  # how later versions of transformers size the full blocks
        small["per_layer_config"], small["global_head_dim"] = None, sizes["global_head_dim"]
        small["num_global_key_value_heads"] = sizes["num_global_key_value_heads"]
    return small
