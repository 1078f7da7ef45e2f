"""Qwen3.5 and Gemma 4 as they are published. test_families.py has their numbers."""

import json
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

from nla_megatron.errors import InputError
from nla_megatron.models.megatron_args import megatron_args
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import open_model
from tests.on_ranks import pytest_on_ranks
from tests.reference import load_reference
from tests.tiny import save_tiny_model, tiny_tokenizer

AS_PUBLISHED = {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "output_gate_type": "swish",
}


def change_text_config(folder, **options):
    config = json.loads((file := folder / "config.json").read_text())
    config.get("text_config", config).update(options)
    file.write_text(json.dumps(config))
    return folder


def save_gemma(folder, text_folder):
    """Its config has the options of the published ones, which later versions spell otherwise."""
    text = load_reference(text_folder)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4}
    config = transformers.Gemma4Config(text_config=text.config, vision_config=vision)
    model = transformers.Gemma4ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    values = json.loads((file := folder / "config.json").read_text())
    values["text_config"].pop("per_layer_config", None)
    values["text_config"] |= {"global_head_dim": 16, "num_global_key_value_heads": 2}
    file.write_text(json.dumps(values))


def save_qwen(folder, text_folder):
    text = load_reference(text_folder)
    text.config.rope_parameters |= {"mrope_interleaved": True, "mrope_section": [1, 1, 0]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=vision | {"out_hidden_size": 32, "num_position_embeddings": 4},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder, save_original_format=False)
    tiny_tokenizer().save_pretrained(folder)
    tensors = load_file(file := folder / "model.safetensors")
    drafter = {"mtp.norm.weight": tensors["lm_head.weight"][0].clone()}
    save_file(tensors | drafter, file, {"format": "pt"})
    change_text_config(folder, **AS_PUBLISHED)


def test_multimodal_folders_and_their_adapters_load(tmp_path, pytestconfig):
    for family in ("qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "small gemma4"):
        save = save_gemma if "gemma" in family else save_qwen
        save(tmp_path / f"{family} multimodal", save_tiny_model(tmp_path / family, family))
    pytest_on_ranks(1, Path(__file__).with_name("multimodal_on_ranks.py"), tmp_path, pytestconfig)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid' is not supported"),
        ({"attn_output_gate": False}, "attn_output_gate=False is not supported"),
        ({"attention_bias": True}, "attention_bias=True is not supported"),
        ({"linear_num_value_heads": 6}, "must be a multiple of linear_num_key_heads"),
    ],
    ids=str,
)
def test_an_option_that_changes_the_model_is_refused_by_name(option, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        open_model(change_text_config(save_tiny_model(tmp_path, "qwen3_5_text"), **option))


def test_what_it_cannot_run_on_is_refused_before_any_weights_load(tmp_path):
    architecture = open_model(save_tiny_model(tmp_path, "qwen3_5_text")).architecture
    with pytest.raises(InputError, match=r"transformer_engine is not supported for Qwen3\.5"):
        megatron_args(architecture, Layout(transformer_impl="transformer_engine"))
    with pytest.raises(InputError, match=r"context-parallel-size is not supported for Qwen3\.5"):
        architecture.require("--context-parallel-size")
