"""The built-in script on two ranks: what it computes, what it saves, and how it resumes."""

import shutil
from importlib.util import find_spec
from itertools import permutations

import pytest
import torch
from safetensors.torch import load_file

from nla_megatron import load_sidecar
from tests.launch import python
from tests.training.expected import untrained_reconstructor_scores, verbalizer_loss
from tests.training.runs import KILL_DURING_SECOND_SAVE, train_each

TP = ["--tensor-model-parallel-size", 2, "--sequence-parallel"]
PP = ["--pipeline-model-parallel-size", 2]
CP = ["--context-parallel-size", 2, "--transformer-impl", "local"]
RECOMPUTE = "--recompute-granularity full --recompute-method block --recompute-num-layers 2".split()
WHOLE_FILE = ["--global-batch-size", 32, "--lr", 3e-3]
SIX_STEPS = ["--micro-batch-size", 4, "--global-batch-size", 8, "--train-iters", 6, "--lr", 3e-3]
OWN_MODEL = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 64
--position-embedding-type rope --swiglu --bf16 --fp32-residual-connection""".split()
SHARDED = [*SIX_STEPS, "--use-distributed-optimizer"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def runs(tiny, folder):
    def saving(name):
        return ["--save", folder / name, "--save-interval", 2]

    learning = [*WHOLE_FILE, "--train-iters", 70, "--lr", 1e-2, "--nla-valid-data", tiny.data]
    reconstructing = [*WHOLE_FILE, "--train-iters", 4, "--nla-role", "ar"]
    frozen = [*WHOLE_FILE, "--train-iters", 2, "--nla-freeze-embeddings", *PP]
    commands = {
        "learning": [*learning, "--micro-batch-size", 16, "--tensorboard-dir", folder / "board"],
        "add": [*WHOLE_FILE, *PP, "--nla-mode", "add", "--eval-interval", 1, "--eval-iters", 0],
        "held-out": [
            *SIX_STEPS,
            *PP,
            "--num-virtual-stages-per-pipeline-rank",
            2,
            "--split",
            "3,1",
        ],
        "frozen": [*frozen, *saving("frozen")],
        "frozen, recomputed": [*frozen, *RECOMPUTE],
        "all frozen": [*WHOLE_FILE, "--train-iters", 2, "--freeze-all-layers"],
        "ar, TP": [*reconstructing, *TP, *saving("ar")],
        "ar, PP": [*reconstructing, *PP],
        "ar, CP": [*reconstructing, *CP],
        "whole": [*SHARDED, *TP],
        "evaluated": [*SHARDED, *TP, "--nla-valid-data", tiny.data, "--eval-interval", 2],
        "plain Adam": [*SIX_STEPS, *TP, *saving("plain"), "--dataloader-type", "cyclic"],
        "killed": [*SHARDED, *TP, *saving("killed"), KILL_DURING_SECOND_SAVE],
    }
    if find_spec("wandb"):
        wandb = ["--wandb-project", "p", "--wandb-exp-name", "e", "--wandb-save-dir", folder]
        commands["held-out"] += wandb
    commands = {name: [*tiny.flags, *flags] for name, flags in commands.items()}
    own = [*OWN_MODEL, *SIX_STEPS, *TP, "--nla-data", tiny.data, *saving("own")]
    # As a run of another model leaves it, if it is killed during its first save.
    (folder / "frozen" / "huggingface").mkdir(parents=True)
    (folder / "frozen" / "huggingface" / "config.json").write_text('{"model_type": "gpt2"}')
    return train_each(2, folder, {"own": own} | commands, check=False)


@pytest.fixture(scope="module")
def resumed(tiny, folder, runs):
    commands = {}
    for name, flags in {"same": TP, "PP": PP, "DP": [], "CP": CP}.items():
        copy = shutil.copytree(folder / "killed", folder / name)
        commands[name] = [*SHARDED, *flags, "--save", copy, "--save-interval", 2]
    if torch.cuda.is_available():
        del commands["CP"]  # it would also change the layer spec, which has a test of its own
    commands["plain Adam"] = [*SIX_STEPS, *PP, "--load", folder / "plain", "--ckpt-step", 2]
    # No --nla-hf-model: a checkpoint is complete without the model that it started from.
    commands = {name: ["--nla-data", tiny.data, *flags] for name, flags in commands.items()}
    return train_each(2, folder, commands)


def test_the_first_loss_is_hugging_faces_on_the_responses_in_both_modes(tiny, runs):
    for name, mode in [("learning", "replace"), ("add", "add")]:
        expected = verbalizer_loss(tiny.model, tiny.data, mode)
        assert runs[name].logged("lm loss")[1] == pytest.approx(expected, rel=2e-6)


def test_a_model_that_reads_its_vectors_opens_a_gap_to_shuffled_ones(runs):
    names = ["lm loss", "shuffled lm loss", "shuffled gap"]
    true, shuffled, gap = (runs["learning"].evaluated(name)[-1] for name in names)
    assert gap == pytest.approx(shuffled - true, abs=1e-5)
    assert gap > 0.2


def test_the_gap_reaches_tensorboard(folder, runs):
    events = b"".join(file.read_bytes() for file in (folder / "board").iterdir())
    assert b"shuffled gap validation" in events


@pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
def test_the_gap_reaches_wandb_with_no_flag_for_tensorboard(folder, runs):
    [record] = folder.glob("wandb/offline-run-*/*.wandb")
    assert b"shuffled gap validation" in record.read_bytes()


def test_split_holds_out_rows_also_in_an_interleaved_pipeline(runs):
    assert len(runs["held-out"].evaluated("shuffled gap")) == 2


def test_evaluating_on_the_way_changes_no_step(runs):
    assert len(runs["evaluated"].evaluated("lm loss")) == 4
    for name in ("lm loss", "grad norm"):
        assert runs["evaluated"].logged(name) == pytest.approx(runs["whole"].logged(name), rel=1e-6)


def test_frozen_embeddings_do_not_stop_recomputed_blocks_from_learning(runs):
    plain, recomputed = runs["frozen"], runs["frozen, recomputed"]
    assert recomputed.logged("lm loss") == pytest.approx(plain.logged("lm loss"), rel=1e-5)
    assert plain.logged("lm loss")[2] < plain.logged("lm loss")[1]


def test_a_run_with_every_layer_frozen_injects_and_learns_nothing(runs):
    losses, expected = runs["all frozen"].logged("lm loss"), runs["frozen"].logged("lm loss")[1]
    assert losses == pytest.approx({1: expected, 2: expected}, rel=1e-5)


def test_a_checkpoint_exports_with_its_sidecar_and_only_what_was_trained_changed(
    tiny, folder, runs
):
    python("-m", "nla_megatron", "convert", folder / "frozen", folder / "exported")
    before, after = (load_file(f / "model.safetensors") for f in (tiny.model, folder / "exported"))
    unchanged = [name for name in before if torch.equal(before[name], after[name])]
    assert unchanged == ["model.embed_tokens.weight"]
    sidecar = load_sidecar(folder / "exported")
    assert (sidecar.kind, sidecar.role, sidecar.mode) == ("model", "av", "replace")
    assert (sidecar.injection_scale, sidecar.marker) == (5, load_sidecar(tiny.data).marker)


def test_a_model_that_only_megatrons_flags_describe_generates_from_its_checkpoint(
    tiny, folder, runs
):
    prompt = ["--chat", "--prompt", "<c><INJECT></c> is", "--vectors", f"{tiny.data}@[0:1]"]
    limits = ["--max-new-tokens", 6, "--temperature", 0]
    done = python("-m", "nla_megatron", "generate", folder / "own", *prompt, *limits)
    assert done.stdout.startswith("n")  # as most of its responses do


def test_a_reconstructor_starts_from_block_k_and_learns_alike_under_each_layout(tiny, folder, runs):
    mse, fve = untrained_reconstructor_scores(tiny.model, tiny.data, layer=2)
    logged = runs["ar, TP"].logged("mse")
    assert logged[1] == pytest.approx(mse, rel=1e-5)
    assert logged[4] < logged[1]
    assert 1 - logged[1] / load_sidecar(folder / "ar").fve_baseline == pytest.approx(fve, abs=1e-5)
    for name in ("ar, PP", "ar, CP"):
        assert runs[name].logged("mse") == pytest.approx(logged, rel=1e-4)


def test_a_kill_during_a_save_leaves_the_previous_checkpoint_and_its_sidecar(folder, runs):
    assert "killed" not in runs
    assert any((folder / "killed" / "iter_0000004").iterdir())
    assert (folder / "killed" / "latest_checkpointed_iteration.txt").read_text() == "2"
    assert load_sidecar(folder / "killed").mode == "replace"


def test_a_killed_run_continues_with_the_same_losses_under_any_layout(runs, resumed):
    losses = runs["whole"].logged("lm loss")
    rest = {step: losses[step] for step in range(3, 7)}
    for name, run in resumed.items():
        assert run.logged("lm loss") == pytest.approx(rest, rel=1e-5), name


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine")
def test_weights_saved_under_either_layer_spec_load_under_the_other(tiny, tmp_path):
    commands = {}
    for first, second in permutations(["local", "transformer_engine"]):
        flags, saved = [*tiny.flags, *SIX_STEPS, "--transformer-impl"], tmp_path / first
        commands[first] = [*flags, first, "--save", saved, "--save-interval", 3]
        commands[f"from {first}"] = [*flags, second, "--load", saved, "--ckpt-step", 3]
        commands[f"from {first}"].append("--no-load-optim")
    runs = train_each(1, tmp_path, commands)
    for first in ("local", "transformer_engine"):
        saved, loaded = (runs[name].logged("lm loss")[4] for name in (first, f"from {first}"))
        assert loaded == pytest.approx(saved, rel=1e-5), first
