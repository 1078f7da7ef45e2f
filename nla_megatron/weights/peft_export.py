"""Writing an adapter as the folder that PEFT loads."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from nla_megatron.data.hub import split_revision
from nla_megatron.errors import InputError
from nla_megatron.weights.adapter import Adapter, Pair
from nla_megatron.weights.hugging_face_folder import VALUE_HEAD_FILE, read_json, save_tensors
from nla_megatron.weights.model_source import ModelSource
from nla_megatron.weights.peft_folder import BASE_CHECKSUM, CONFIG_FILE, TENSORS_FILE, is_routed
from nla_megatron.weights.peft_options import is_among
from nla_megatron.weights.weight_map import WeightMap, layer_of


def write_peft(source: ModelSource, folder: Path) -> None:
    """Write all that `source` adds to its root as one adapter."""
    adapter, root = _flattened(source), source.root
    # A reconstructor that started from a verbalizer's adapter has none of its later blocks.
    layers = WeightMap(source.architecture).linear_layers
    prefix = _prefix(root)
    pairs = {prefix + name: adapter.pairs[name] for name in layers if name in adapter.pairs}
    if routed := list(filter(is_routed, pairs)):
        raise InputError(f"an adapter on {routed[0]} can only be written merged. Add --merge.")

    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": factor.contiguous().clone()
        for name, pair in pairs.items()
        for letter, factor in (("A", pair.a), ("B", pair.b))
    }
    # PEFT will be given a Megatron checkpoint's export, whose files differ from the checkpoint's.
    header = {} if root.checkpoint else {BASE_CHECKSUM: root.weights_checksum}
    save_tensors(tensors, folder / TENSORS_FILE, **header)
    if adapter.head is not None:
        save_tensors({"weight": adapter.head.contiguous()}, folder / VALUE_HEAD_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps(_config(pairs, root), indent=2) + "\n")


def _flattened(source: ModelSource) -> Adapter:
    assert source.adapter and source.base
    vocabulary = map(layer_of, WeightMap(source.architecture).vocabulary_tensors())
    for name in (*source.adapter.whole, *source.adapter.pairs.keys() & set(vocabulary)):
        raise InputError(f"an adapter that holds {name} can only be written merged. Add --merge.")
    return source.adapter.on(_flattened(source.base)) if source.base.adapter else source.adapter


def _prefix(root: ModelSource) -> str:
    assert root.hf_folder
    has_vision = "vision_config" in read_json(root.hf_folder / "config.json")
    return root.architecture.naming.base_prefix + "language_model." * has_vision


def _config(pairs: dict[str, Pair], root: ModelSource) -> dict[str, Any]:
    ranks = {name: len(pair.a) for name, pair in pairs.items()}
    alphas = {name: round(pair.scale * len(pair.a), 12) for name, pair in pairs.items()}
    [(rank, _)], [(alpha, _)] = (Counter(x.values()).most_common(1) for x in (ranks, alphas))
    base, revision = split_revision(root.lasting_name)
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if root.architecture.is_encoder_decoder else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "fan_in_fan_out": root.architecture.naming.transposed,
        "target_modules": _targets(list(pairs), root),
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
    }


def _targets(adapted: list[str], root: ModelSource) -> list[str] | str:
    """Return short names, which is what other tools expect, if they choose the same layers."""
    short, prefix = sorted({name.rpartition(".")[2] for name in adapted}), _prefix(root)
    layers = (prefix + name for name in WeightMap(root.architecture).linear_layers)
    if [name for name in layers if is_among(name, short)] == adapted and "language" not in prefix:
        return short
    return "|".join(map(re.escape, adapted))
