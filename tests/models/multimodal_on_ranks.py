"""Run by test_multimodal.py."""

import peft
import pytest
import torch
import transformers

from nla_megatron.errors import InputError
from nla_megatron.weights.conversion import convert
from nla_megatron.weights.hugging_face_folder import read_config
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model
from nla_megatron.weights.portable_files import write_config
from tests.adapters import save_adapter, with_adapter
from tests.on_ranks import shared_folder
from tests.reference import load_reference
from tests.tiny import tiny_sidecar
from tests.weights.adapters_on_ranks import ALONE, logits_error

FOLDER = shared_folder()
TEXT, MULTIMODAL = FOLDER / "qwen3_5_text", FOLDER / "qwen3_5_text multimodal"


def with_its_vision_tower():
    return transformers.AutoModelForImageTextToText.from_pretrained(MULTIMODAL).eval()


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "small gemma4"]
)
def test_a_multimodal_folder_gives_its_text_model_and_exports_it(family):
    source, reference = open_model(FOLDER / f"{family} multimodal"), load_reference(FOLDER / family)
    assert logits_error(source, reference) < 1e-4
    convert(source, checkpoint := FOLDER / f"{family} checkpoint", ALONE, None)
    convert(open_model(checkpoint), export := FOLDER / f"{family} export", ALONE, None)
    assert logits_error(source, load_reference(export)) < 1e-4


def test_an_adapters_names_may_have_language_model_in_them_or_not():
    without = save_adapter(FOLDER / "without", TEXT)
    reference = peft.PeftModel.from_pretrained(load_reference(TEXT), without)
    assert logits_error(open_model(without, MULTIMODAL), reference) < 1e-4

    reference = with_adapter(with_its_vision_tower()).eval()
    with torch.no_grad():
        for name, parameter in reference.named_parameters():
            if "visual" in name and "lora_B" in name:  # as training on text leaves it
                parameter.zero_()
    reference.save_pretrained(within := FOLDER / "within")
    assert logits_error(open_model(within), reference) < 1e-4
    assert logits_error(open_model(MULTIMODAL), reference) > 1e-2


def test_peft_puts_an_exported_adapter_on_the_multimodal_model():
    source = open_model(save_adapter(FOLDER / "to export", TEXT), MULTIMODAL)
    convert(source, export := FOLDER / "exported adapter", ALONE, None)
    assert (
        logits_error(source, peft.PeftModel.from_pretrained(with_its_vision_tower(), export).eval())
        < 1e-4
    )


def test_a_small_gemma_4_refuses_to_recompute_what_its_blocks_hand_on():
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform"}
    with pytest.raises(InputError, match="they must run in one pass"):
        load_model(open_model(FOLDER / "small gemma4"), ALONE, **recompute, recompute_num_layers=1)


@pytest.mark.parametrize(("family", "last"), [("small gemma4", 1), ("gemma4_text", 0)])
def test_first_blocks_that_transformers_would_misread_are_not_exported(family, last):
    source, folder = open_model(FOLDER / family), FOLDER / "refused"
    with pytest.raises(InputError, match=f"no config for the first {last + 1} blocks"):
        write_config(
            read_config(source.hf_folder), source.architecture.up_to(last), ALONE.dtype, folder
        )


@pytest.mark.parametrize(("family", "layer"), [("small gemma4", 2), ("qwen3_5_text", 3)])
def test_a_vector_that_no_later_token_could_read_is_refused(family, layer):
    source = open_model(FOLDER / family)
    with pytest.raises(InputError, match=f"added at block {layer} would reach no later token"):
        load_model(source, ALONE, tiny_sidecar(mode="add", inject_layer=layer))
