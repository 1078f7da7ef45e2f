"""An export is one model under transformers 4 and 5, and its card's code computes what we do."""

import json
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from nla_megatron.weights.model_card import write_card
from nla_megatron.weights.model_source import open_model
from tests.generation.encoder_decoder.t5 import load_t5, save_tiny_t5
from tests.launch import python
from tests.other_versions import environment_with
from tests.reference import load_reference
from tests.tiny import (
    CHAT,
    FAMILIES,
    MORE_MODELS,
    VARIANTS,
    save_tiny_model,
    tiny_sidecar,
    tiny_tokenizer_with_bos,
)
from tests.weights.plain_transformers import logits_of, tokenized

HERE = Path(__file__).parent
DECODERS = [*FAMILIES, *MORE_MODELS]
VERBALIZERS = [f"{name}-{mode}" for name in [*DECODERS, "t5"] for mode in ("replace", "add")]
PLAIN = [
    "flan-t5",
    "t5 tied unscaled",
    "t5 untied scaled",
    "own tokenizer class",
    "bf16",
    *VARIANTS,
]


def change_config(folder, **options):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


def save_models(models, plain):
    for name in DECODERS:
        theta = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
        options = {"tie_word_embeddings": name == "llama"} | (theta if name == "qwen2" else {})
        save_tiny_model(models / name, name, **options)
    # One whose chat template leaves the BOS to the tokenizer, and one with no template.
    for name, template in (("llama", CHAT.replace("<s>", "|")), ("gpt2", None)):
        (models / name / "chat_template.jinja").unlink()
        tokenizer = tiny_tokenizer_with_bos()
        tokenizer.chat_template = template
        tokenizer.save_pretrained(models / name)

    for name in VARIANTS:
        save_tiny_model(plain / name, name)
    save_tiny_t5(models / "t5", flan=False)
    save_tiny_t5(plain / "flan-t5", flan=True)
    for name, flan in (("t5 tied unscaled", False), ("t5 untied scaled", True)):
        save_tiny_t5(plain / name, flan=flan)
        change_config(plain / name, scale_decoder_outputs=flan)

    save_tiny_model(plain / "own tokenizer class")
    pieces = ["<unk>", "<s>", "</s>", "▁", *"Helo,ω!h", "▁h", "el"]
    transformers.LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=[("▁", "h"), ("e", "l")],
        extra_special_tokens=["<extra>"],
        chat_template={"default": CHAT, "tool_use": "tools"},
    ).save_pretrained(plain / "own tokenizer class")

    tensors = load_file(file := save_tiny_model(plain / "bf16") / "model.safetensors")
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, file, {"format": "pt"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    save_models(folder / "models", folder / "plain")
    python(HERE / "export_all.py", folder)
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    return torch.load(folder / "ours.pt")


@pytest.fixture(scope="module", params=["5", "4"], ids="transformers {}".format)
def results(request, folder):
    old = request.param == "4"
    env = environment_with("transformers 4") if old else {}
    file = folder / f"{request.param}.pt"
    python(HERE / "plain_transformers.py", folder / "exports", file, cold=old, env=env)
    results = torch.load(file)
    assert results["version"].startswith(request.param)
    return results


@pytest.fixture
def theirs(results, name):
    if ("qwen3_5" in name or "gemma4" in name) and results["version"].startswith("4"):
        pytest.skip("transformers 4 has neither Qwen3.5 nor Gemma 4")
    return results


@pytest.mark.parametrize("name", [*DECODERS, "t5", *PLAIN])
def test_an_export_has_the_logits_and_the_tokens_of_its_source(name, folder, theirs):
    source = folder / ("plain" if name in PLAIN else "models") / name
    found = theirs[name if name in PLAIN else f"{name}-add"]
    assert found["tokenizer"] == tokenized(source)
    assert found["dtype"] == ("torch.bfloat16" if name == "bf16" else "torch.float32")
    wanted = logits_of(load_t5(source) if "t5" in name else load_reference(source))
    assert (found["logits"] - wanted).abs().max() <= (0.1 if name == "bf16" else 1e-4)


@pytest.mark.parametrize("name", VERBALIZERS)
def test_a_verbalizers_card_gives_our_answers(name, ours, theirs):
    assert theirs[name]["answers"] == ours[name]
    found = torch.stack(theirs[name]["first logits"])
    assert (found[0] - found[1]).abs().max() > 2e-3, "the vector must matter"
    if "t5" not in name:
        assert (found - ours[f"{name} first logits"]).abs().max() <= 1e-4


@pytest.mark.parametrize("name", [name for name in DECODERS if name != "small gemma4"])
def test_a_reconstructors_card_gives_our_vector_and_error(name, ours, theirs):
    (vector, error), found = ours[f"{name}-ar"], theirs[f"{name}-ar"]
    assert (found["vector"] - vector).norm() <= 1e-4 * vector.norm()
    assert found["error"] == pytest.approx(error, rel=1e-4)


def test_all_that_convert_writes_follows_the_umask(folder):
    written = [*folder.glob("exports/*/**/*"), *folder.glob("checkpoints/*/**/*")]
    assert {path.suffix for path in written} >= {".safetensors", ".distcp", ".json"}
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in written} == {
        (True, 0o750),
        (False, 0o640),
    }


def test_users_text_stays_inside_the_cards_code(folder):
    _, front, card = (folder / "exports/llama-add/README.md").read_text("utf-8").split("---\n")
    assert yaml.safe_load(front) == {"library_name": "transformers"}
    assert [line for line in card.splitlines() if line.startswith("```")] == ["```python", "```"]
    assert [line[:9] for line in card.splitlines() if "<b>" in line] == ["PROMPT = "]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"base_model": "Some/model-7B"}, "base_model: Some/model-7B"),
        ({"injection_scale": None, "scale_is_set": True}, "reads raw vectors"),
        ({"injection_scale": None}, "no code for its vectors"),
        ({"av_template": None}, "no code for its vectors"),
        ({"kind": "dataset"}, "no code for its vectors"),
    ],
)
def test_a_card_says_what_the_sidecar_records_and_guesses_nothing(fields, says, tmp_path):
    architecture = open_model(save_tiny_model(tmp_path)).architecture
    write_card(tmp_path, architecture, tiny_sidecar(**fields))
    card = (tmp_path / "README.md").read_text("utf-8")
    assert says in card
    assert ("def explain" in card) == ("no code" not in says)
