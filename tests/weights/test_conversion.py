from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nla_megatron.data.sidecar_files import save_sidecar
from tests.on_ranks import pytest_on_ranks
from tests.reference import load_reference
from tests.tiny import FAMILIES, WIDTH, save_tiny_model, tiny_sidecar, tiny_tokenizer


@pytest.mark.parametrize("ranks", [1, 4], ids=["one rank", "TP2+SP x PP2"])
def test_models_convert_exactly(ranks, tmp_path, pytestconfig):
    for family in FAMILIES:
        save_tiny_model(tmp_path / family, family)
    save_tiny_model(tmp_path / "five blocks", "qwen3", num_hidden_layers=5)
    save_tiny_model(tmp_path / "16 wide", "gemma3_text", hidden_size=16)
    model = load_reference(tmp_path / "qwen2").bfloat16()
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    save_own_head_under_a_tied_config(save_tiny_model(tmp_path / "own head", "llama"))
    save_multimodal(tmp_path / "gemma3_text", tmp_path / "multimodal")
    save_reconstructor(tmp_path / "gemma3_text", tmp_path / "reconstructor")
    module = Path(__file__).with_name("conversion_on_ranks.py")
    pytest_on_ranks(ranks, module, tmp_path, pytestconfig)


def save_own_head_under_a_tied_config(folder):
    tensors = load_file(file := folder / "model.safetensors")
    tensors["lm_head.weight"] = torch.randn(259, WIDTH) / 10
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})


def save_multimodal(text_folder, folder):
    text = load_reference(text_folder)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(folder)


def save_reconstructor(base_folder, folder):
    """Blocks 0 to 2 in bf16, with no final norm, and a value head in fp32."""
    model = load_reference(base_folder).bfloat16()
    model.config.num_hidden_layers, model.config.layer_types = 3, model.config.layer_types[:3]
    del model.model.layers[3:]
    model.model.norm = model.lm_head = torch.nn.Identity()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    save_file({"weight": torch.randn(WIDTH, WIDTH) / 10}, folder / "value_head.safetensors")
    save_sidecar(tiny_sidecar(kind="model", role="ar"), folder)
