"""Stand-ins for published pairs, by name and with no flag, beside what their users' readers do.

Those readers are transformers and PEFT with a hook. The folders lack what the real ones lack.
"""

from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from nla_megatron.prompts.markers import encode_prompt
from nla_megatron.prompts.templates import av_prompt
from nla_megatron.weights.model_source import open_model
from tests.adapters import load_adapter, save_adapter
from tests.commands import read_json_lines, run_all
from tests.hub import serving
from tests.models.test_multimodal import change_text_config, save_qwen
from tests.reference import block_output, injected, load_reference
from tests.tiny import (
    CHAT,
    HEAD,
    WIDTH,
    save_tiny_model,
    tiny_sidecar,
    tiny_tokenizer,
    tiny_tokenizer_with_bos,
    tiny_vectors,
)

LAYER, NEW_TOKENS, SCALE = 2, 6, 5.0
VECTORS, MARKED = tiny_vectors(4), tiny_sidecar()
THINKING = "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
CHAOTIC = {"initializer_range": 0.4, "tie_word_embeddings": False}


class Pair(NamedTuple):
    family: str
    verbalizer: str
    reconstructor: str
    base: str | None = None
    """Under a verbalizer that is an adapter."""
    shared_sidecar: bool = False
    """One at the repository's top. The reconstructor then has no tokenizer."""

    @property
    def is_upstream(self):
        return self.verbalizer.startswith("kitft/")

    @property
    def reads_all_layers(self):
        return "all-layer" in self.verbalizer

    @property
    def templates(self):
        actor, critic = "<c>{injection_char}</c> is", "<text>{explanation}</text> <summary>"
        if self.reads_all_layers:
            return {"actor": "Layer {layer}: " + actor, "critic": "[Layer {layer:02d}] " + critic}
        return {"actor": actor, "critic": critic}


SUBJECT = "Qwen/Qwen3.6-27B"
RL, ALL = "ceselder/qwen3.6-27b-nla-rl", "agu18dec/qwen3.6-27b-all-layer-nla-rl2000"
NANO = "syvb/nanonla-qwen3-8b-L24"
PAIRS = {
    "kitft": Pair("qwen2", "kitft/nla-qwen2.5-7b-L20-av", "kitft/nla-qwen2.5-7b-L20-ar"),
    "kitft, gemma": Pair(
        "gemma3_text", "kitft/nla-gemma3-12b-L32-av", "kitft/nla-gemma3-12b-L32-ar"
    ),
    "asher577": Pair(
        "qwen3",
        "asher577/nla-qwen-3-8b/av",
        "asher577/nla-qwen-3-8b/ar",
        "asher577/nla-warmstart-2x/av",
    ),
    "syvb": Pair("qwen3", f"{NANO}-rl-lora/p0.0", f"{NANO}-ar", f"{NANO}-av"),
    "ceselder": Pair(
        "qwen3_5_text",
        f"{RL}/av_rl_adapters/iter_000600",
        f"{RL}/ar_reconstructor",
        f"{RL}/av_base",
        True,
    ),
    "agu18dec": Pair("qwen3_5_text", f"{ALL}/av", f"{ALL}/ar", SUBJECT, True),
}


def tokenizer_of(pair):
    tokenizer = tiny_tokenizer_with_bos() if "gemma" in pair.family else tiny_tokenizer()
    tokenizer.chat_template = CHAT + THINKING
    return tokenizer


def write_sidecar(folder, pair, role):
    marker = MARKED.marker
    tokens = {
        "injection_char": MARKED.injection_char,
        "injection_token_id": marker.token_id,
        "injection_left_neighbor_id": marker.left_id,
        "injection_right_neighbor_id": marker.right_id,
    }
    if pair.is_upstream:
        document = {"kind": "nla_model", "schema_version": 2, "role": role, "d_model": WIDTH}
        document |= {"extraction": {"injection_scale": SCALE}, "extraction_layer_index": LAYER}
    else:  # the training data's, as it was
        blocks = {"layers": [0, 1, 2, 3]} if pair.reads_all_layers else {"layer_index": LAYER}
        extraction = {"base_model": SUBJECT, "d_model": WIDTH, "norm": "none"} | blocks
        document = {"kind": "nla_dataset", "schema_version": 1, "extraction": extraction}
        document["stage"] = "ar_sft" if role == "ar" else "rl"
    document |= {"tokens": tokens, "prompt_templates": pair.templates}
    (folder / "nla_meta.yaml").write_text(yaml.safe_dump(document))


def save_reconstructor(folder, pair):
    """The first blocks, with no final norm and no LM head."""
    blocks = 4 if pair.reads_all_layers else LAYER + 1
    config = transformers.AutoConfig.from_pretrained(save_tiny_model(folder, pair.family))
    kinds = {"layer_types": config.layer_types[:blocks]}
    change_text_config(folder, num_hidden_layers=blocks, **kinds)
    gone = ("model.norm.", "lm_head.", f"model.layers.{blocks}.")
    prefix = "model.language_model." if pair.verbalizer.startswith(RL) else "model."
    file = folder / "model.safetensors"
    tensors = {
        prefix + name.removeprefix("model.").removeprefix("language_model."): tensor
        for name, tensor in load_file(file).items()
        if not name.replace("language_model.", "").startswith(gone)
    }
    save_file(tensors, file, {"format": "pt"})
    save_file({"weight": HEAD}, folder / "value_head.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    save_qwen(root / SUBJECT, save_tiny_model(root / "text", "qwen3_5_text", **CHAOTIC))
    for pair in PAIRS.values():
        av, ar, whole = (
            root / name
            for name in (pair.verbalizer, pair.reconstructor, pair.base or pair.verbalizer)
        )
        if pair.base != SUBJECT:
            save_tiny_model(whole, pair.family, **CHAOTIC)
        tokenizer_of(pair).save_pretrained(whole)
        if pair.base:
            save_adapter(av, whole, use_rslora=True)
            config = av / "adapter_config.json"
            config.write_text(config.read_text().replace(str(whole), "/cluster/merged"))
        save_reconstructor(ar, pair)
        if pair.shared_sidecar:
            write_sidecar(ar.parent, pair, "av")
        else:
            tokenizer_of(pair).save_pretrained(ar)
            write_sidecar(whole, pair, "av")
            write_sidecar(ar, pair, "ar")
    return root


@pytest.fixture(scope="module")
def hub(root, tmp_path_factory):
    with serving(root, tmp_path_factory.mktemp("cache")) as hub:
        yield hub


@pytest.fixture(scope="module")
def ours(hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    np.save(vectors := folder / "vectors.npy", VECTORS)
    greedy = ["--temperature=0", f"--max-new-tokens={NEW_TOKENS}"]
    commands = {
        name: ["explain", pair.verbalizer, vectors, "--reconstructor", pair.reconstructor, *greedy]
        + [f"--nla-extract-layer={LAYER}"] * pair.reads_all_layers
        for name, pair in PAIRS.items()
    }
    run_all(folder, 1, commands, cold=True, env=hub.environment)
    return {name: read_json_lines(folder / f"{name}.stdout") for name in PAIRS}


def their_prompt(pair):
    content = pair.templates["actor"].format(injection_char=MARKED.injection_char, layer=LAYER)
    options = {"enable_thinking": False} if pair.family == "qwen3_5_text" else {}
    return (
        tokenizer_of(pair)
        .apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, **options
        )
        .input_ids
    )


@torch.no_grad()
def their_answers(root, pair, shift=0):
    folder, ids = root / pair.verbalizer, their_prompt(pair)
    model = (
        load_adapter(folder, root / pair.base).merge_and_unload()
        if pair.base
        else load_reference(folder)
    )
    site, mode = (
        (0, ids.index(MARKED.marker.token_id) + shift),
        "replace" if pair.is_upstream else "add",
    )
    for vector in torch.tensor(VECTORS):
        scaled = SCALE * vector / vector.norm()
        with injected(model, torch.tensor([ids]), [site], [scaled], mode) as embeddings:
            new = model.generate(
                inputs_embeds=embeddings, max_new_tokens=NEW_TOKENS, do_sample=False
            )
        yield tokenizer_of(pair).decode(new[0], skip_special_tokens=True).strip()


@pytest.mark.parametrize("name", PAIRS)
def test_the_prompt_has_the_readers_ids(name, hub):
    source = open_model(PAIRS[name].verbalizer).at_layer(LAYER)
    found = encode_prompt(source.tokenizer, av_prompt(source.sidecar), source.sidecar)
    assert found == their_prompt(PAIRS[name])


@pytest.mark.parametrize("name", PAIRS)
def test_explanations_and_scores_are_the_readers(name, root, ours):
    pair, said = PAIRS[name], [record["explanation"] for record in ours[name]]
    assert said == list(their_answers(root, pair))
    assert said != list(their_answers(root, pair, shift=1))

    model = load_reference(root / pair.reconstructor)
    for text, vector, record in zip(said, torch.tensor(VECTORS), ours[name], strict=True):
        prompt = pair.templates["critic"].format(explanation=text, layer=LAYER)
        ids = tokenizer_of(pair).encode(prompt, add_special_tokens=pair.is_upstream)
        cosine = torch.cosine_similarity(HEAD @ block_output(model, ids, -1)[-1], vector, 0)
        assert record["cosine"] == pytest.approx(cosine.item(), abs=1e-4)
