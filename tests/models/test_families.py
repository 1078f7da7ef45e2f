"""The models of `MORE_MODELS`: windows, soft caps, routing, stretched RoPE and other norms."""

from pathlib import Path

import pytest

from nla_megatron.data.sidecar_files import save_sidecar
from tests.launch import python
from tests.on_ranks import pytest_on_ranks
from tests.reference import load_reference
from tests.tiny import MORE_MODELS, VARIANTS, save_tiny_data, save_tiny_model, tiny_sidecar
from tests.training.expected import verbalizer_loss
from tests.training.runs import train_each
from tests.verbalizers import save_verbalizer

TP = ["--tensor-model-parallel-size", 2, "--sequence-parallel"]
RUNS = {
    "gemma2": ["--context-parallel-size", 2],
    "mistral": ["--pipeline-model-parallel-size", 2],
    "qwen3_moe": ["--expert-model-parallel-size", 2],
    "qwen3_5_text": TP,
    "qwen3_5_moe_text": ["--pipeline-model-parallel-size", 2],
    "gemma4_text": TP,
    "small gemma4": TP,
    "olmo3": ["--context-parallel-size", 2],
    "yarn": ["--context-parallel-size", 2, "--transformer-impl", "local"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for name in MORE_MODELS | VARIANTS:
        sidecar = tiny_sidecar(kind="model", role="av", mode="replace")
        save_sidecar(sidecar, save_tiny_model(folder / name, name))
        save_verbalizer(folder / f"{name} verbalizer", name, "replace")
    stacked = load_reference(folder / "qwen3_moe")
    stacked.save_pretrained(folder / "stacked", save_original_format=False)
    return folder


@pytest.mark.parametrize("ranks", [1, 4])
def test_each_use_equals_hugging_face(ranks, folder, pytestconfig):
    pytest_on_ranks(ranks, Path(__file__).with_name("families_on_ranks.py"), folder, pytestconfig)


@pytest.fixture(scope="module")
def runs(folder):
    data = save_tiny_data(folder / "av_sft.parquet")
    steps = ["--nla-data", data, "--global-batch-size", 32, "--train-iters", 3, "--lr", 3e-3]
    steps += ["--lr-decay-style", "constant"]

    def command(name, *flags):
        return ["--nla-hf-model", folder / name, *steps, *flags]

    saving = ["--save", folder / "trained", "--save-interval", 2, "--train-iters", 2]
    commands = {name: command(name, *layout) for name, layout in RUNS.items()}
    commands["saved"] = command("qwen3_moe", *RUNS["qwen3_moe"], *saving)
    commands["reconstructor"] = command("gemma2", *TP, "--nla-role", "ar")
    return train_each(2, folder, commands)


@pytest.mark.parametrize("name", RUNS)
def test_train_starts_from_hugging_faces_loss_and_lowers_it(name, folder, runs):
    assert runs[name].error is None
    losses = runs[name].logged("lm loss")
    wanted = verbalizer_loss(folder / name, folder / "av_sft.parquet", "replace")
    assert losses[1] == pytest.approx(wanted, rel=1e-5)
    assert losses[3] < losses[2] < losses[1]


def test_a_reconstructor_trains_without_the_cap_on_logits(runs):
    errors = runs["reconstructor"].logged("mse")
    assert errors[3] < errors[1]


def test_experts_trained_on_two_ranks_export_with_the_loss_of_the_next_step(folder, runs):
    python("-m", "nla_megatron", "convert", folder / "trained", folder / "exported")
    found = verbalizer_loss(folder / "exported", folder / "av_sft.parquet", "replace")
    assert found == pytest.approx(runs["qwen3_moe"].logged("lm loss")[3], rel=1e-4)
