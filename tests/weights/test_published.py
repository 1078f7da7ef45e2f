"""Small stand-ins for published pairs, laid out as their users describe, on a loopback Hub."""

import json
import shutil

import pytest
import yaml
from safetensors.torch import save_file

from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.data.sidecar_schema import to_document
from nla_megatron.errors import InputError
from nla_megatron.prompts.templates import ar_prompt, av_prompt
from nla_megatron.prompts.tokenizing import load_tokenizer
from nla_megatron.weights.model_source import open_model
from nla_megatron.weights.published import PUBLISHED
from tests.adapters import save_adapter
from tests.hub import COMMIT, serving
from tests.launch import ROOT
from tests.tiny import AR_TEMPLATE, HEAD, save_tiny_model, save_tiny_reconstructor, tiny_sidecar

DATA = tiny_sidecar(kind="dataset", stage="rl", ar_template=AR_TEMPLATE)
ALL_LAYERS = "agu18dec/qwen3.6-27b-all-layer-nla-rl2000"
ADAPTERS = {
    "asher577/nla-qwen-3-8b/av": "asher577/nla-warmstart-2x/av",
    "syvb/nanonla-qwen3-8b-L24-rl-lora/p0.0": "syvb/nanonla-qwen3-8b-L24-av",
    "ceselder/qwen3.6-27b-nla-rl/av_rl_adapters/iter_000400": "ceselder/qwen3.6-27b-nla-rl/av_base",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    for adapter, base in ADAPTERS.items():
        save_sidecar(
            DATA, save_tiny_model(root / base, "qwen3_5_text" if "3.6" in base else "qwen3")
        )
        file = save_adapter(root / adapter, root / base, use_rslora=True) / "adapter_config.json"
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "/x"})
        )
    save_sidecar(DATA, save_tiny_model(root / "org/pair/av").parent)
    (save_tiny_reconstructor(root / "org/pair/run/ar") / "nla_meta.yaml").unlink()
    shutil.copytree(root / "org/pair/run/ar", root / "org/pair/av/older")
    return root


@pytest.fixture
def hub(root, tmp_path):
    with serving(root, tmp_path) as hub:
        yield hub


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_published_adapter_opens_on_its_true_base_in_add_mode_with_no_flag(name, hub, root):
    source = open_model(name)
    assert source.base.name == ADAPTERS[name]
    assert (source.sidecar.mode, source.sidecar.inject_layer) == ("add", 1)
    assert source.sidecar.template_options == ({"enable_thinking": False} if "3.6" in name else {})
    assert source.checksum == open_model(root / name, root / ADAPTERS[name]).checksum


@pytest.mark.parametrize("revision", ["", f"@{COMMIT}"])
def test_a_subfolder_brings_only_its_own_files_and_the_sidecar_above_it(revision, hub, root):
    source = open_model(f"org/pair/av{revision}")
    own = [f"av/{file.name}" for file in (root / "org/pair/av").glob("*.*")]
    assert sorted(hub.sent) == sorted([*own, "nla_meta.yaml"])
    assert (source.sidecar.role, source.sidecar.marker) == ("av", DATA.marker)
    assert source.sidecar.mode is None, "only the table may say how an unknown pair was trained"
    assert load_tokenizer(f"org/pair/av{revision}").name_or_path == str(source.hf_folder)


def test_the_pair_for_all_layers_opens_with_no_flag_and_names_the_layer_in_both_prompts(hub, root):
    save_tiny_model(base := root / "Qwen/Qwen3.6-27B", "qwen3_5_text")
    save_adapter(root / ALL_LAYERS / "av", base, use_rslora=True)
    save_tiny_model(ar := root / ALL_LAYERS / "ar", "qwen3_5_text")
    save_file({"weight": HEAD}, ar / "value_head.safetensors")
    document = to_document(DATA, "dataset", "rl")
    document["extraction"] |= {"layers": [0, 1, 2, 3]}
    document["prompt_templates"] = {
        "actor": "Layer {layer}: <c>{injection_char}</c>",
        "critic": "[Layer {layer:02d}] {explanation}",
    }
    del document["nla_megatron"]
    (root / ALL_LAYERS / "nla_meta.yaml").write_text(yaml.safe_dump(document))

    av, ar = (open_model(f"{ALL_LAYERS}/{half}").at_layer(1) for half in ("av", "ar"))
    assert (av.base.name, av.sidecar.mode, av.sidecar.thinking) == (
        "Qwen/Qwen3.6-27B",
        "add",
        False,
    )
    assert av_prompt(av.sidecar) == "Layer 1: <c><INJECT></c>"
    assert (ar.layer, ar.architecture.blocks, ar.sidecar.special_tokens) == (1, 4, False)
    assert ar_prompt("x", ar.sidecar) == "[Layer 01] x"


def test_a_reconstructor_takes_the_sidecar_that_the_pair_shares(hub):
    source = open_model("org/pair/run/ar")
    assert source.architecture.has_value_head
    assert (source.sidecar.role, source.sidecar.ar_template) == ("ar", AR_TEMPLATE)


def test_a_repository_with_no_model_at_its_top_says_to_name_a_subfolder(hub):
    with pytest.raises(InputError, match="name that, as in org/pair/av"):
        open_model("org/pair")
    assert hub.sent == []


def test_a_missing_path_below_a_folder_that_exists_is_not_asked_of_the_hub(hub, root, monkeypatch):
    monkeypatch.chdir(root)
    with pytest.raises(InputError, match="the folder org/pair/typo does not exist"):
        open_model("org/pair/typo")


@pytest.mark.parametrize("repository", PUBLISHED)
def test_the_docs_list_each_pair_of_the_table(repository):
    assert repository in (ROOT / "docs/published.md").read_text("utf-8").lower()
