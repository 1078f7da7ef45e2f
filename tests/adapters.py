"""Adapters as PEFT and EasyNLA write them, with a B that is not zero."""

import json
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file

from tests.reference import load_reference
from tests.tiny import HEAD


def with_adapter(model, seed=0, **options):
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    is_gpt2 = model.config.model_type == "gpt2"
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=is_gpt2, **options))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:  # which start at zero
                parameter.normal_(std=0.2)
            elif "modules_to_save" in name:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def save_adapter(folder, base, seed=0, **options):
    with_adapter(load_reference(str(base)), seed, **options).save_pretrained(folder)
    # The first pattern to match counts, and older PEFT sorts them as it saves.
    config = Path(folder, "adapter_config.json")
    patterns = {name: value for name, value in options.items() if name.endswith("_pattern")}
    config.write_text(json.dumps(json.loads(config.read_text()) | patterns))
    return folder


def load_adapter(folder, base):
    return peft.PeftModel.from_pretrained(load_reference(base), folder).eval()


def save_easy_reconstructor(folder, base, blocks=3, **meta):
    """Return the model of which the last block's output, times `HEAD`, is the reconstruction."""
    model, targets = load_reference(base), ["q_proj", "v_proj", "down_proj"]
    del model.model.layers[blocks:]
    model = with_adapter(model, target_modules=targets, use_rslora=True).base_model.model
    tensors = {f"backbone.{n}": p.detach() for n, p in model.named_parameters() if "lora_" in n}
    folder.mkdir(parents=True)
    save_file(tensors | {"value_head.weight": HEAD}, folder / "ar_lora_value_head.safetensors")
    written = {"ar_num_layers": blocks, "lora_r": 4, "lora_alpha": 6, "quant": "none"}
    written |= {"target_modules": targets, "final_norm_stripped": True}
    (folder / "ar_meta.json").write_text(json.dumps(written | meta))
    return model
