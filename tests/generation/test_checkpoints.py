"""Models that never came from Hugging Face: trained from flags, then loaded and served."""

import json

import pytest

from tests.generation import checkpoint_checks
from tests.launch import torchrun
from tests.tiny import save_tiny_data, save_tiny_model
from tests.training.runs import train_each

# No learning, and large weights: the models stay chaotic, and often favour a padded token.
COMMON = """--num-layers 4 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 64
--hidden-dropout 0 --attention-dropout 0 --init-method-std 0.3 --lr 0 --micro-batch-size 16
--global-batch-size 32 --train-iters 1 --save-interval 1 --no-save-optim"""
ROPE = "--position-embedding-type rope --swiglu --disable-bias-linear"
PIPELINE = "--pipeline-model-parallel-size 2"
UNSTEADY = "--moe-expert-capacity-factor 0.5 --moe-input-jitter-eps 0.5"
MODELS = {
    "gpt-like": "--use-mup --mup-embedding-mult 0.5 --mup-base-hidden-size 16",
    "experts": f"{ROPE} --num-experts 4 --moe-router-dtype fp32 --nla-mode add",
    "dropping": f"{ROPE} --num-experts 4 {UNSTEADY}",
    "hybrid": f"{ROPE} --hybrid-layer-pattern *|-*- {PIPELINE} --rotary-percent 0.5",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    tokenizer = save_tiny_model(folder / "tokenizer")
    data = save_tiny_data(folder / "data.parquet", base_model=str(tokenizer))
    commands = {
        name: [*f"{COMMON} {flags}".split(), "--nla-data", data, "--save", folder / name]
        for name, flags in MODELS.items()
    }
    runs, report = train_each(2, folder, commands), folder / "report.json"
    checkpoints = [folder / name for name in MODELS]
    layout = ["--nla-fp32", "--tensor-model-parallel-size", 2, "--sequence-parallel"]
    torchrun(4, checkpoint_checks.__file__, report, data, *checkpoints, *layout, *PIPELINE.split())
    return runs, json.loads(report.read_text())


@pytest.mark.parametrize("name", [name for name in MODELS if UNSTEADY not in MODELS[name]])
def test_a_loaded_checkpoint_has_the_loss_that_training_logged(results, name):
    runs, found = results
    assert found[name]["loss"] == pytest.approx(runs[name].logged("lm loss")[1], rel=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_the_engine_answers_as_plain_passes_do_and_never_with_padding(results, name):
    found = results[1][name]
    assert found["engine"] == found["plain"]
    assert len(set(map(tuple, found["engine"]))) > 1


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_of_one_row_extracts_what_a_hook_on_the_block_sees(results, name):
    assert results[1][name]["extraction error"] < 1e-6
