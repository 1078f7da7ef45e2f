"""A verbalizer and a reconstructor of a real shape, whose weights are drawn as they load."""

import contextlib
import json
import random
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.weights.hugging_face_folder import VALUE_HEAD_FILE
from nla_megatron.weights.model_source import open_model
from nla_megatron.weights.peft_folder import CONFIG_FILE, TENSORS_FILE
from nla_megatron.weights.weight_map import WeightMap

QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}
QWEN_27B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
    "tie_word_embeddings": False,
}
LAYER_OF_27B = 42
LAYER, PROMPT_TOKENS, MARKER_AT, SCALE = 20, 125, 112, 150.0
TINY = {"hidden_size": 56, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 20000}
"""To try a script on CPU."""


def config_of(shape: dict[str, Any]) -> Any:
    return transformers.AutoConfig.for_model(**{"model_type": "qwen2"} | shape)


@torch.no_grad()
def randomize(model: Any) -> Any:
    """A tensor is drawn from its name, so a model's first blocks are the same in each process."""
    for name, parameter in model.named_parameters():
        draws = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        parameter.normal_(mean=1 if "norm" in name else 0, std=0.02, generator=draws)
    return model


def drawing_weights() -> contextlib.AbstractContextManager[Any]:
    return mock.patch("nla_megatron.weights.loading.load_weights", lambda c, *_: randomize(*c))


def accept_every_rollout() -> None:
    """Random weights never end an answer, and the reconstructor would get none to learn from."""
    prepare_machine()
    from nla_megatron.rl.policy import Policy

    def roll_out(*arguments: Any, own: Any = Policy.roll_out, **options: Any) -> Any:
        return [replace(rollout, is_well_formed=True) for rollout in own(*arguments, **options)]

    mock.patch.object(Policy, "roll_out", roll_out).start()


def words(count: int) -> str:
    return " ".join(f"w{random.randrange(2, 10000)}" for _ in range(count))


def save_models_without_weights(folder: Path, shape: dict[str, Any], prose: bool = False) -> None:
    """Each token is a word, so an explanation is as long for the reconstructor as it was drawn.

    With `prose`, one word in 25 that the verbalizer can draw ends a sentence.
    """
    names = ["</s>", "ω", *(f"w{number}" for number in range(2, shape["vocab_size"]))]
    if prose:  # `words` keeps to the first 10,000
        ends = range(10_000, len(names), max((len(names) - 10_000) * 25 // len(names), 1))
        for number in ends:
            names[number] += "."
    core = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "w2"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    # In a folder of its own, since transformers gives any Qwen2 its usual kind of tokenizer.
    tokenizer.save_pretrained(folder / "tokenizer")
    layer = LAYER_OF_27B if shape.get("model_type") == QWEN_27B["model_type"] else LAYER
    for name, blocks in [("av", shape["num_hidden_layers"]), ("ar", layer + 1)]:
        config_of(shape | {"num_hidden_layers": blocks}).save_pretrained(folder / name)
    save_file({}, folder / "ar" / VALUE_HEAD_FILE)

    prompt = f"{words(MARKER_AT)} {{injection_char}} {words(PROMPT_TOKENS - MARKER_AT - 1)}"
    common = Sidecar(
        kind="model",
        d_model=shape["hidden_size"],
        extract_layer=layer,
        base_model=f"{folder}/tokenizer",
    )
    verbalizer = Sidecar(injection_char="ω", injection_scale=SCALE, av_template=prompt)
    reconstructor = Sidecar(role="ar", ar_template=f"{{explanation}} {words(12)}")
    save_sidecar(verbalizer.over(common), folder / "av")
    save_sidecar(reconstructor.over(common), folder / "ar")


def save_adapters(folder: Path, rank: int) -> tuple[Path, Path]:
    """After `save_models_without_weights`: return both halves as PEFT adapters of `av`."""
    base, halves = open_model(folder / "av").architecture, []
    for half, architecture in [("av", base), ("ar", open_model(folder / "ar").architecture)]:
        tensors = {}
        for name, (rows, columns) in WeightMap(architecture).linear_layers.items():
            for factor, shape in [("A", (rank, columns)), ("B", (rows, rank))]:
                key = f"base_model.model.model.{name}.lora_{factor}.weight"
                tensors[key] = 0.01 * torch.randn(shape, dtype=torch.bfloat16)
        halves.append(adapter := folder / f"{half}-adapter")
        adapter.mkdir()
        save_file(tensors, adapter / TENSORS_FILE)
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
        config |= {"base_model_name_or_path": str(folder / "av"), "target_modules": "all-linear"}
        (adapter / CONFIG_FILE).write_text(json.dumps(config))
        save_sidecar(load_sidecar(folder / half), adapter)
    save_file({"weight": torch.eye(base.width)}, halves[1] / VALUE_HEAD_FILE)
    return halves[0], halves[1]
