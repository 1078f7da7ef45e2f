import json
import os
import tempfile
from pathlib import Path

import pytest
import transformers

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.models import families
from nla_megatron.weights.model_source import open_model
from tests.tiny import FAMILIES, MORE_MODELS, save_tiny_model


def config_folder(folder, family="llama", **options):
    values = {"model_type": family} | FAMILIES.get(family, {}) | options
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def test_each_family_has_a_small_model_that_the_tests_compare_with_hugging_face():
    assert set(families.FAMILIES) - set(FAMILIES | MORE_MODELS) == {"t5"}  # which has its own


@pytest.mark.parametrize("family", ["mixtral", "bart", "not_a_model", None])
def test_an_unknown_architecture_is_refused_by_name(family, tmp_path):
    with pytest.raises(InputError, match=f"architecture '?{family}'? is not supported"):
        open_model(config_folder(tmp_path, family))


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"a_new_trick": 2}, "a_new_trick"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "rope_type"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_type"),
        ("qwen3_moe", {"num_experts_per_tok": 1, "norm_topk_prob": True}, "norm_topk_prob"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("phi3", {"partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ("olmo2", {"attention_bias": True}, "attention_bias"),
        ("t5", {"feed_forward_proj": "gated-silu"}, "dense_act_fn"),
    ],
)
def test_an_option_that_changes_the_model_is_refused_by_name(family, options, name, tmp_path):
    with pytest.raises(InputError, match=f"option [\\w.]*{name}.* is not supported"):
        open_model(config_folder(tmp_path, family, **options))


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen2", {"layer_types": ["sliding_attention"] * 4}, "there is no window"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 4}, "layer_types='chunked_attention'"),
        ("llama", {"transformers_weights": "../other.safetensors"}, "inside the model's folder"),
        ("llama", {"transformers_weights": "adapter_model.bin"}, "must name a .safetensors"),
        ("qwen3_moe", {"num_experts": 0}, "must be from 1 to num_experts"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": -1.0}}, "YaRN's factor"),
        ("llama", {"transformers_weights": 3}, "transformers_weights"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(family, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        open_model(config_folder(tmp_path, family, **options))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "qwen3_moe",
            {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0},
        ),
        ("qwen3", {"use_qk_norm": True}),
        ("llama", {"auto_map": {"AutoConfig": "own.Config"}, "do_sample": True, "max_length": 9}),
    ],
)
def test_an_option_of_published_configs_that_transformers_ignores_is_ignored(
    family, options, tmp_path
):
    wanted = open_model(config_folder(tmp_path, family)).architecture
    assert open_model(config_folder(tmp_path, family, **options)).architecture == wanted


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "."])
def test_a_file_that_may_not_be_read_is_not_said_to_be_missing(name):
    with tempfile.TemporaryDirectory() as made:  # pytest's folders are closed to other users
        open_model(folder := save_tiny_model(Path(made)))  # so that all is imported
        folder.chmod(0o755)
        (folder / name).chmod(0)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root may read anything
        try:
            with pytest.raises(InputError, match=f"cannot read {folder / name}.*Permission denied"):
                open_model(folder)
        finally:
            os.seteuid(user)


def test_a_config_from_transformers_4_reads_like_its_successor(tmp_path):
    old = {"rope_theta": 1e6, "rope_scaling": None, "torch_dtype": "bfloat16"}
    old |= {"sliding_window": 131072, "use_sliding_window": False, "max_window_layers": 2}
    flags = open_model(config_folder(tmp_path, "qwen2", **old)).architecture.flags
    assert (flags["rotary_base"], "window_size" in flags) == (1e6, False)
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert open_model(tmp_path).architecture.flags == flags


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, tmp_path):
    wanted = open_model(config_folder(tmp_path)).architecture
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding, newline="\r\n")
    assert open_model(tmp_path).architecture == wanted


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "neither Hugging Face's config.json nor Megatron's"),
        ({"config.json": '{"model_type": "llama",'}, r"cannot read .*config.json: .* line 1"),
        ({"config.json": "[]"}, "one JSON object"),
        ({"config.json": '{"model_type": "gpt2", "n_embd": "wide"}'}, "n_embd"),
        ({"config.json": '{"model_type": "gpt2", "n_embd": 1, "n_embd": 2}'}, "'n_embd' twice"),
        ({"config.json": '{"model_type": "gpt2"}', "model.safetensors": "cut"}, "Download it"),
        ({"latest_checkpointed_iteration.txt": "7\n"}, "iter_0000007 is not a finished"),
    ],
)
def test_a_broken_folder_is_refused_with_its_cause(files, cause, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        open_model(tmp_path)


def test_a_checkpoint_that_lost_its_base_models_config_is_refused(tmp_path):
    for part in ("huggingface", "iter_0000007"):
        (tmp_path / part).mkdir()
    (tmp_path / "iter_0000007" / ".metadata").touch()
    with pytest.raises(InputError, match=r"huggingface/config\.json"):
        open_model(tmp_path / "iter_0000007")


def test_a_mistyped_path_is_not_taken_for_a_name_on_the_hub(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_model(tmp_path / "missing")
    with pytest.raises(InputError, match="is a file"):
        open_model(config_folder(tmp_path) / "config.json")


def test_a_reconstructor_without_its_value_head_is_refused(tmp_path):
    save_sidecar(Sidecar(role="ar", extract_layer=3), config_folder(tmp_path))
    with pytest.raises(InputError, match=r"lacks value_head\.safetensors"):
        open_model(tmp_path)
