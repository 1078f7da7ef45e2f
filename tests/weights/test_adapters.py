"""Adapters as models. What is wrong with one is said before any rank starts."""

import json
import shutil
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.flags import add_adapter_arguments
from nla_megatron.weights.model_source import open_model
from nla_megatron.weights.peft_export import write_peft
from tests.adapters import save_adapter, save_easy_reconstructor
from tests.hub import serving
from tests.on_ranks import pytest_on_ranks
from tests.tiny import save_tiny_model, save_tiny_reconstructor

LAYER = "base_model.model.model.layers.1.self_attn.k_proj"
VISION = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.k_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), base)


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def configure(adapter, **options):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


def retouch(adapter, changes):
    tensors = load_file(file := adapter / "adapter_model.safetensors") | changes
    save_file({key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, file)


@pytest.mark.parametrize("ranks", [1, 2])
def test_adapters_load_train_and_export_as_in_peft(ranks, tmp_path, pytestconfig):
    pytest_on_ranks(ranks, Path(__file__).with_name("adapters_on_ranks.py"), tmp_path, pytestconfig)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("use_dora", True),
        ("trainable_token_indices", [3]),
        ("bias", "all"),
        ("lora_bias", True),
        ("layer_replication", [[0, 2], [1, 4]]),
        ("alora_invocation_tokens", [3]),
        ("init_lora_weights", "pissa"),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("an_option_of_next_year", 1),
        ("r", 0),
        ("lora_alpha", "large"),
    ],
)
def test_an_option_that_we_do_not_implement_is_refused_by_name(adapter, name, value):
    configure(adapter, **{name: value})
    with pytest.raises(InputError, match=rf"\b{name} is .*not supported.*merge_and_unload"):
        open_model(adapter)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{LAYER}.lora_B.weight": None}, r"lacks .*k_proj.lora_B"),
        ({f"{LAYER}.lora_{f}.weight": None for f in "AB"}, "lacks model.layers.1.self_attn.k_proj"),
        ({f"{LAYER}.lora_A.weight": torch.ones(5, 32)}, "gives it rank 4"),
        ({f"{LAYER}.lora_B.weight": torch.ones(32, 4)}, r"to be \[32, 32\], but it is \[16, 32\]"),
        ({f"{LAYER}.lora_B.weight": torch.full((16, 4), torch.nan)}, "k_proj is not finite"),
        ({f"{LAYER}.lora_magnitude_vector": torch.ones(16)}, "holds .*lora_magnitude_vector"),
        ({"base_model.model.lm_head.lora_A.weight": torch.ones(4, 32)}, "lacks lm_head.lora_B"),
        ({"base_model.model.lm_head.weight": torch.ones(300, 32)}, "resized: Merge"),
        ({"base_model.model.score.weight": torch.ones(2, 32)}, "holds score.weight.*Merge"),
        ({f"{LAYER}.weight": torch.full((16, 32), torch.inf)}, "k_proj.weight is not finite"),
        ({f"{VISION}.lora_{f}.weight": torch.ones(4, 4) for f in "AB"}, "changes .*vision_tower"),
    ],
)
def test_no_tensor_is_ignored_and_none_may_be_missing(adapter, changes, cause):
    retouch(adapter, changes)
    with pytest.raises(InputError, match=cause):
        open_model(adapter)


def test_an_untrained_adapter_on_a_vision_tower_is_no_obstacle(adapter, original):
    retouch(
        adapter,
        {f"{VISION}.lora_A.weight": torch.ones(4, 4), f"{VISION}.lora_B.weight": torch.zeros(4, 4)},
    )
    assert open_model(adapter).adapter.pairs.keys() == open_model(original).adapter.pairs.keys()


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"intermediate_size": 64}, "mlp.* but it is"),
        ({"num_hidden_layers": 3}, "adapts layers.3.*which its base lacks"),
        ({"num_hidden_layers": 5}, "lacks model.layers.4"),
    ],
)
def test_a_base_of_another_shape_is_refused(adapter, tmp_path, shape, cause):
    with pytest.raises(InputError, match=f"{cause}.*--nla-adapter-base"):
        open_model(adapter, save_tiny_model(tmp_path / "other", **shape))


def test_our_export_knows_its_base_when_moved_and_from_one_of_the_same_shape(
    original, base, tmp_path
):
    (export := tmp_path / "export").mkdir()
    write_peft(open_model(original), export)
    moved = shutil.copytree(base, tmp_path / "moved")
    (moved / "notes.json").write_text("{}")
    assert open_model(export, moved).base.name == str(moved)
    with pytest.raises(InputError, match="other weight files"):
        open_model(export, save_tiny_model(tmp_path / "other", initializer_range=0.3))


def test_the_base_may_be_named_for_an_adapter_under_an_adapter(adapter, original, base, tmp_path):
    configure(adapter, base_model_name_or_path="/gone")
    (upper := tmp_path / "upper").mkdir()
    write_peft(open_model(original), upper)
    configure(upper, base_model_name_or_path=str(adapter))
    header = {"nla_base_checksum": open_model(adapter, base).weights_checksum}
    file = upper / "adapter_model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items()}, file, header)
    source = open_model(upper, base)
    assert (source.base.name, source.root.name) == (str(adapter), str(base))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"base_model_name_or_path": None}, "names no base.*--nla-adapter-base"),
        (
            {"base_model_name_or_path": "/their/disk"},
            "/their/disk does not exist.*--nla-adapter-base",
        ),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head.weight"),
        ({"target_modules": "(q_proj"}, "no regular expression"),
    ],
)
def test_a_config_that_cannot_be_followed_says_why(adapter, options, cause):
    configure(adapter, **options)
    with pytest.raises(InputError, match=cause):
        open_model(adapter)


def test_an_adapter_that_changes_nothing_gets_a_warning(adapter, original, capsys):
    def is_warned_of(folder):
        open_model(folder)
        return "is the same model as its base" in capsys.readouterr().err

    assert not is_warned_of(original)
    configure(adapter, lora_alpha=0)
    assert is_warned_of(adapter)
    configure(adapter, lora_alpha=6)
    tensors = load_file(adapter / "adapter_model.safetensors")
    retouch(adapter, {key: 0 * tensor for key, tensor in tensors.items() if "lora_B" in key})
    assert is_warned_of(adapter)


@pytest.mark.parametrize("revision", ["unsloth", "main"])
def test_a_base_that_is_a_folder_has_no_revision(adapter, base, revision):
    configure(adapter, revision=revision)
    assert open_model(adapter).base.name == str(base)


def test_unsloths_name_is_no_revision_of_a_base_on_the_hub(adapter, base, tmp_path):
    shutil.copytree(base, tmp_path / "org" / "base")
    configure(adapter, base_model_name_or_path="org/base", revision="unsloth")
    with serving(tmp_path, tmp_path / "cache"):
        assert open_model(adapter).base.name == "org/base"


@pytest.fixture
def moved_pair(base, tmp_path):
    """Two adapters of ours, each on a base of its own, in a folder that was then renamed."""
    for name, spread in (("av", 0.02), ("ar", 0.3)):
        own = save_tiny_model(tmp_path / "study" / "bases" / name, initializer_range=spread)
        (export := tmp_path / "study" / "rl" / name).mkdir(parents=True)
        write_peft(open_model(save_adapter(tmp_path / name, own)), export)
    return (tmp_path / "study").rename(tmp_path / "moved")


def test_a_pair_that_moved_with_its_bases_needs_no_flag(moved_pair):
    for name in ("av", "ar"):
        assert open_model(moved_pair / "rl" / name).base.name == str(moved_pair / "bases" / name)
    save_tiny_model(moved_pair / "bases" / "av", initializer_range=0.1)
    with pytest.raises(InputError, match=r"does not exist.*--nla-adapter-base"):
        open_model(moved_pair / "rl" / "av")


def test_one_command_names_a_base_for_each_half_of_a_pair(moved_pair, monkeypatch):
    monkeypatch.chdir(moved_pair)
    Path("bases").rename("elsewhere")
    add_adapter_arguments(parser := ArgumentParser())
    flags = [f"--nla-adapter-base=rl/{name}=elsewhere/{name}" for name in ("av", "ar")]
    bases = parser.parse_args(flags).nla_adapter_base
    for name in ("av", "ar"):
        assert open_model(moved_pair / "rl" / name, bases).base.name == f"elsewhere/{name}"
    for wrong in (["elsewhere/av"], ["elsewhere/av", "elsewhere/ar"]):
        with pytest.raises(InputError, match="ADAPTER=MODEL"):
            open_model("rl/ar", wrong)
    with pytest.raises(InputError, match=r"the folder \./typo does not exist"):
        open_model("rl/ar", ["./typo=elsewhere/ar"])


def test_an_adapter_that_is_its_own_base_is_refused(adapter):
    configure(adapter, base_model_name_or_path=str(adapter))
    with pytest.raises(InputError, match="its own base"):
        open_model(adapter)


def test_an_adapter_beside_a_models_weights_is_applied_to_them(adapter, base):
    configure(adapter, base_model_name_or_path="/gone")
    source = open_model(shutil.copytree(base, adapter, dirs_exist_ok=True))
    assert len(source.adapter.pairs) == 4 * 7


def test_an_adapter_and_its_base_may_be_hub_names(adapter, base, tmp_path, monkeypatch):
    configure(adapter, base_model_name_or_path="org/base", revision="v2")
    for name, files, branch in (("adapter", adapter, "main"), ("base", base, "v2")):
        cached = tmp_path / "hub" / f"models--org--{name}"
        shutil.copytree(files, cached / "snapshots" / ("a" * 40))
        (cached / "refs").mkdir()
        (cached / "refs" / branch).write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (export := tmp_path / "export").mkdir()
    write_peft(open_model("org/adapter"), export)
    config = json.loads((export / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/base", "v2")


def test_a_base_of_another_name_than_the_recorded_one_gets_a_warning(adapter, base, capsys):
    for recorded, is_warned in ((f"/cluster/{base.name}", False), ("/cluster/av_merged", True)):
        configure(adapter, base_model_name_or_path=recorded)
        open_model(adapter, base)
        assert (f"was trained on {recorded}" in capsys.readouterr().err) == is_warned


def test_a_merged_reconstructor_never_loses_its_final_norm_in_silence(tmp_path, capsys):
    sidecar = load_sidecar(save_tiny_reconstructor(tmp_path))
    save_sidecar(replace(sidecar, kind="dataset", role=None), tmp_path)  # as EasyNLA leaves it
    open_model(tmp_path)
    assert "runs without its final norm" in capsys.readouterr().err
    (meta := tmp_path / "ar_meta.json").write_text('{"final_norm_stripped": true}')
    open_model(tmp_path)
    assert "final norm" not in capsys.readouterr().err
    for text in ('{"final_norm_stripped": false}', "{}"):  # EasyNLA takes both for a kept norm
        meta.write_text(text)
        with pytest.raises(InputError, match="keeps its final norm is not supported"):
            open_model(tmp_path)


def test_a_pickled_adapter_is_not_read(adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(InputError, match="pickled weights are never read"):
        open_model(adapter)


@pytest.mark.parametrize("meta", [{"quant": "4bit"}, {"final_norm_stripped": False}])
def test_an_easynla_reconstructor_that_we_would_misread_is_refused(base, tmp_path, meta):
    save_easy_reconstructor(tmp_path / "ar", base, **meta)
    with pytest.raises(InputError, match=next(iter(meta))):
        open_model(tmp_path / "ar", base)
