"""An export's config and tokenizer, spelt so that transformers 4 and 5 read the same model.

Version 5 reads all of version 4's spellings. Version 4 passes over the new ones in silence.
"""

import json
from pathlib import Path
from typing import Any

import torch

from nla_megatron.models.architecture import Architecture
from nla_megatron.prompts.tokenizing import Tokenizer
from nla_megatron.weights.hugging_face_folder import PreTrainedConfig


def write_config(
    config: PreTrainedConfig, architecture: Architecture, dtype: torch.dtype, folder: Path
) -> None:
    """Write the `config` of the model that `architecture` may be the first blocks of."""
    assert architecture.family is not None
    config.dtype, config.num_hidden_layers = dtype, architecture.blocks
    values = json.loads(config.to_json_string())
    for name in ("transformers_weights", *architecture.family.ignored):
        values.pop(name, None)
    values["torch_dtype"] = values["dtype"]
    values["tie_word_embeddings"] = config.tie_word_embeddings
    if values.get("layer_types"):
        values["layer_types"] = values["layer_types"][: architecture.blocks]
    if architecture.family.in_version_4 and (rope := values.pop("rope_parameters", None)):
        values |= _rope(rope, architecture)
    if architecture.family.export_config:
        architecture.family.export_config(values, architecture.all_flags)
    _write_json(values, folder / "config.json")


def _rope(parameters: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    parameters = parameters.get("full_attention", parameters)
    scaling = {name: value for name, value in parameters.items() if name != "rope_theta"}
    if scaling["rope_type"] == "yarn":  # version 4 cannot derive it
        scaling["factor"] = architecture.flags["rotary_scaling_factor"]
    is_plain = scaling["rope_type"] == "default"
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": None if is_plain else scaling}


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Write `tokenizer` as it runs here, under the one class that takes tokenizer.json as it is.

    A model's own class rebuilds parts of it, such as the BOS, from defaults that differ by version.
    """
    tokenizer.save_pretrained(folder)
    pipeline = json.loads((folder / "tokenizer.json").read_bytes())
    settings = "model_max_length model_input_names padding_side truncation_side".split()
    settings += ["clean_up_tokenization_spaces", "split_special_tokens"]
    values = {name: getattr(tokenizer, name) for name in settings} | {
        **tokenizer.special_tokens_map,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "additional_special_tokens": list(map(str, tokenizer.extra_special_tokens)),
        "added_tokens_decoder": {token.pop("id"): token for token in pipeline["added_tokens"]},
        "add_prefix_space": (pipeline["pre_tokenizer"] or {}).get("add_prefix_space", False),
    }
    _write_json(values, folder / "tokenizer_config.json")


def _write_json(values: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
