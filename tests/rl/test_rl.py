"""The `rl` command, on a toy pair."""

import json
import shutil
import statistics
from importlib.util import find_spec
from pathlib import Path

import pytest

from nla_megatron.cli import rl as command
from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.rl.checkpoints import HALVES
from nla_megatron.weights.model_source import open_model
from tests.adapters import save_adapter
from tests.commands import assert_close, read_json_lines, run_all, run_here
from tests.launch import ROOT, python, torchrun
from tests.on_ranks import pytest_on_ranks
from tests.rl import own_rewards
from tests.tiny import save_tiny_model, tiny_sidecar, tiny_vectors

SHORT = (
    "--global-batch-size 4 --train-iters 6 --nla-eval-rows 8 --eval-interval 3 --lr 1e-3".split()
)
LORA = ["--nla-lora-rank", 4]
FIGURES = {"step", "reward", "fve", "kl", "logprob_gap", "malformed", "grad_norm"}


def flags(pair, run, *more):
    files = ["--nla-verbalizer", pair / "replace", "--nla-reconstructor", pair / "ar"]
    files += ["--nla-data", pair / "rl.parquet", "--save", run]
    return [*files, "--nla-group-size", 4, "--nla-max-new-tokens", 6, "--nla-fp32", *more]


def continued(pair):
    halves = ["--nla-verbalizer", pair / "add adapter", "--nla-reconstructor", pair / "ar on add"]
    return [*halves, "--nla-continue-adapters"]


def own(name):
    return ["--nla-reward", f"{own_rewards.__file__}:{name}"]


def figures_in(run):
    lines = [*read_json_lines(run / "metrics.jsonl"), *read_json_lines(run / "held_out.jsonl")]
    return [{name: value for name, value in line.items() if name != "split"} for line in lines]


def steps_in(run):
    """Return the steps that have a checkpoint, which must be the same for both halves."""
    av, ar = ({int(p.name[5:]) for p in (run / half).glob("iter_*")} for half in HALVES)
    assert av == ar
    return av


def best_of(run):
    return max(read_json_lines(run / "held_out.jsonl"), key=lambda line: line["frozen_fve"])["step"]


@pytest.fixture(scope="module")
def folder(pair, tmp_path_factory):
    """With one process's runs in it."""
    folder = tmp_path_factory.mktemp("rl")
    long = "--global-batch-size 8 --train-iters 24 --eval-interval 99 --lr 5e-4".split()
    long += ["--micro-batch-size", 32, "--nla-reconstructor-lr", 1e-5]
    writers = ["--tensorboard-dir", folder / "board"]
    writers += ["--wandb-project", "p"] * bool(find_spec("wandb"))
    commands = {
        "learns": flags(pair, folder / "learns", *long),
        "control": flags(pair, folder / "control", *long, *own("shuffled")),
        "full": flags(pair, folder / "full", *SHORT, *writers),
        "lora": flags(pair, folder / "lora", *SHORT, *LORA),
        "continued": flags(pair, folder / "continued", *SHORT, *continued(pair)),
    }
    run_all(folder, 1, {name: ["rl", *words] for name, words in commands.items()})
    return folder


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_one_step_is_a_plain_grpos_under_each_layout(ranks, pair, pytestconfig):
    pytest_on_ranks(ranks, Path(__file__).with_name("steps_on_ranks.py"), pair, pytestconfig)


def rise(run):
    """Return the held-out rise under the frozen reconstructor, in its standard errors."""
    first, last = (read_json_lines(file) for file in sorted((run / "samples").iterdir()))
    gains = [a["frozen_mse"] - b["frozen_mse"] for a, b in zip(first, last, strict=True)]
    return statistics.fmean(gains) / statistics.stdev(gains) * len(gains) ** 0.5


def test_it_learns_and_with_shuffled_rewards_it_does_not(folder):
    before, after = read_json_lines(folder / "learns" / "held_out.jsonl")
    print(rise(folder / "learns"), rise(folder / "control"), before, after)
    assert after["frozen_fve"] > before["frozen_fve"] + 3 * before["standard_error"]
    assert before["fve"] == before["frozen_fve"] and after["fve"] != after["frozen_fve"]
    assert rise(folder / "control") < 2 < 3 < rise(folder / "learns")


def test_a_run_leaves_a_line_a_step_samples_a_plot_and_its_writers_files(folder):
    run = folder / "full"
    lines = read_json_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert all(set(line) >= FIGURES for line in lines)
    assert [line["step"] for line in read_json_lines(run / "held_out.jsonl")] == [0, 3, 6]
    samples = read_json_lines(run / "samples" / "step_0000006.jsonl")
    assert [sample["text"] for sample in samples] == [f"text {row}" for row in range(0, 192, 24)]
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    written = [*(folder / "board").iterdir(), *run.glob("wandb/wandb/offline-run-*/*.wandb")]
    assert len(written) == 1 + bool(find_spec("wandb"))
    for file in written:
        assert b"logprob_gap" in file.read_bytes() and b"held_out/frozen_fve" in file.read_bytes()


def test_a_kill_during_a_save_leaves_the_last_one_whole_and_the_run_goes_on_the_same(pair, folder):
    arguments = flags(pair, run := folder / "killed", *SHORT, "--save-interval", 2)
    assert python(
        "-m", "nla_megatron", "rl", *arguments, *own("killed_while_saving"), check=False
    ).returncode
    assert (run / "verbalizer" / "iter_0000004" / ".metadata").exists()
    assert not (run / "reconstructor" / "iter_0000004" / ".metadata").exists()
    assert (run / "verbalizer" / "latest_checkpointed_iteration.txt").read_text() == "3"
    frozen = flags(pair, shutil.copytree(run, folder / "frozen"), *SHORT, "--lr", 0)
    run_all(folder, 1, {"resumed": ["rl", *arguments], "frozen": ["rl", *frozen]})
    assert figures_in(run) == figures_in(folder / "full")
    _, at_3, at_6 = read_json_lines(folder / "frozen" / "held_out.jsonl")
    assert at_3 | {"step": 6} == at_6  # a new learning rate beats the one that was saved


def test_sigterm_saves_a_lora_run_which_goes_on_under_another_layout(pair, folder):
    arguments = flags(pair, run := folder / "terminated", *SHORT, *LORA)
    stopped = python("-m", "nla_megatron", "rl", *arguments, *own("terminated"), check=False)
    assert (stopped.returncode, "saved step 3" in stopped.stderr) == (143, True)
    torchrun(2, "-m", "nla_megatron", "rl", *arguments, "--pipeline-model-parallel-size", 2)
    for ours, unbroken in zip(figures_in(run), figures_in(folder / "lora"), strict=True):
        assert_close(ours, unbroken, rel=1e-3, abs=1e-5)
    assert steps_in(run) == {6, best_of(run)} - {0}


def test_a_step_that_is_refused_loses_none_before_it(pair, folder):
    sharded = [*SHORT, "--use-distributed-optimizer"]
    arguments = ["-m", "nla_megatron", "rl", *flags(pair, run := folder / "refused", *sharded)]
    stopped = torchrun(2, *arguments, *own("not_finite_later"), check=False)
    assert "not_finite_later is inf for the answer" in stopped.stderr
    assert json.loads((run / "rl.json").read_text())["step"] == 2
    torchrun(2, *arguments, "--tensor-model-parallel-size", 2)
    for ours, unbroken in zip(figures_in(run), figures_in(folder / "full"), strict=True):
        assert_close(ours, unbroken, rel=1e-2, abs=1e-4)


def test_both_halves_are_models_for_explain_convert_and_more_rl(pair, folder):
    commands, held_out = {}, f"{pair / 'rl_held_out.parquet'}@[:1]"
    for name in ("full", "lora", "continued"):
        av, ar = (folder / name / half for half in ("verbalizer", "reconstructor"))
        commands[f"{name} av"] = ["convert", av, folder / f"{name} av"]
        commands[f"{name} ar"] = ["convert", ar, folder / f"{name} ar"]
        commands[f"explain {name}"] = [
            "explain",
            av,
            held_out,
            "--reconstructor",
            ar,
            "--seed=1234",
        ]
        halves = [
            "--nla-verbalizer",
            folder / f"{name} av",
            "--nla-reconstructor",
            folder / f"{name} ar",
        ]
        commands[f"more {name}"] = [
            "rl",
            *flags(pair, folder / f"more {name}", *SHORT, *halves, *LORA, "--train-iters=1"),
        ]
    commands["again"] = commands["more lora"]  # which finds no step left
    run_all(folder, 1, commands)
    for name in ("full", "lora", "continued"):
        [said] = read_json_lines(folder / f"explain {name}.stdout")
        sample = read_json_lines(folder / name / "samples" / "step_0000006.jsonl")[0]
        assert (said["explanation"], said["mse"]) == (
            sample["explanation"],
            pytest.approx(sample["mse"], abs=1e-3),
        )
        end = read_json_lines(folder / name / "held_out.jsonl")[-1]
        start = read_json_lines(folder / f"more {name}" / "held_out.jsonl")[0]
        assert start["frozen_fve"] == pytest.approx(end["fve"], abs=1e-3)


def test_a_continued_half_is_one_adapter_on_the_base_of_the_one_it_started_from(pair, folder):
    for half in HALVES:
        source = open_model(folder / "continued" / half)
        assert source.base.name == str(pair / "add")
        assert {len(each.a) for each in source.adapter.pairs.values()} == {4}


def test_each_recipe_runs_at_reduced_size(pair, tmp_path):
    smaller = [*SHORT, "--train-iters", 2, "--lr-warmup-iters", 1, "--micro-batch-size", 4]
    commands = {}
    for recipe in (ROOT / "configs").glob("rl-*.flags"):
        text = recipe.read_text()
        fewer = ["--tensor-model-parallel-size=2"] * ("--tensor-model" in text) + LORA * (
            "--nla-lora" in text
        )
        fewer += continued(pair) * ("--nla-continue-adapters" in text)
        commands[recipe.stem] = [
            "rl",
            f"@{recipe}",
            *flags(pair, tmp_path / recipe.stem, *smaller, *fewer),
        ]
    run_all(tmp_path, 2, commands)
    assert [len(read_json_lines(tmp_path / name / "metrics.jsonl")) for name in commands] == [2] * 4


@pytest.fixture
def refused(pair, tmp_path, monkeypatch):
    """Return what `rl` says to some more flags. It may not get as far as building a model."""
    monkeypatch.setattr("nla_megatron.rl.loop.megatron_args", None)
    monkeypatch.setattr(command, "watch_other_ranks", lambda: None)

    def message(*more, run=tmp_path / "run"):
        with pytest.raises(InputError) as caught:
            run_here("rl", *flags(pair, run, *more))
        return str(caught.value)

    return message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"extract_layer": 1}, "The layer is 2 for the verbalizer"),
        ({"injection_scale": 9.0}, "The injection scale is 5 for the verbalizer"),
        ({"mse_scale": 1.0}, "The mse_scale is 5.657 for the reconstructor"),
        ({"d_model": 16}, "The width is 32 for the verbalizer"),
    ],
)
def test_data_that_disagrees_with_the_halves_is_refused(refused, tmp_path, fields, cause):
    columns = {"activation_vector": tiny_vectors(8)[:, : fields.get("d_model", 32)]}
    write_activations(
        data := tmp_path / "other.parquet", [columns], tiny_sidecar(stage="rl", **fields)
    )
    assert cause in refused("--nla-data", data)
    assert cause in refused("--nla-valid-data", data)


def test_halves_that_disagree_or_have_changed_places_are_refused(refused, pair, tmp_path):
    other = shutil.copytree(pair / "replace", tmp_path / "other")
    save_sidecar(tiny_sidecar(kind="model", role="av", extract_layer=0), other)
    assert "The layer is 0 for the verbalizer" in refused("--nla-verbalizer", other)
    assert "is a reconstructor" in refused("--nla-verbalizer", pair / "ar")
    assert "is not a reconstructor" in refused("--nla-reconstructor", pair / "replace")
    wide = save_tiny_model(tmp_path / "wide", hidden_size=64)
    assert "The width is 64" in refused("--nla-verbalizer", wide)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--nla-max-new-tokens", 20_000], "Lower --nla-max-new-tokens"),
        (["--train-iters", 3, "--lr-warmup-iters", 3], "--lr-warmup-iters must be below"),
        (["--nla-shortest-cut", 1], "It must be at least 2, which is the opening tag"),
        (["--nla-shortest-cut", 6], "and below --nla-max-new-tokens, 6"),
        (["--nla-reward", "by_length"], "Give FILE.py:FUNCTION"),
        (["--nla-reward", "nowhere.py:f"], "cannot load nowhere.py"),
        (own("absent"), "has no function 'absent'"),
        (["--nla-reward", "math:sqrt"], "must take (rollouts, rewards)"),
        (["--nla-lora-alpha", 2], "need --nla-lora-rank"),
        (["--tensor-model-parallel-size", 2], "need a multiple of 2 ranks"),
    ],
)
def test_flags_that_cannot_work_are_refused(refused, more, cause):
    assert cause in refused(*more)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank_pattern": {"v_proj": 2}}, "its layers differ in rank or alpha"),
        ({"exclude_modules": ["layers.1.mlp.up_proj"]}, "it leaves out layers.1.mlp.up_proj"),
        ({"target_modules": ["q_proj", "lm_head"]}, "more than attention and dense MLPs"),
    ],
)
def test_an_adapter_that_training_could_not_save_is_not_continued(
    refused, pair, tmp_path, options, cause
):
    adapter = save_adapter(tmp_path / "adapter", pair / "add", **options)
    assert cause in refused(*continued(pair), "--nla-verbalizer", adapter)


def test_continuing_needs_two_adapters_and_no_lora_flags(refused, pair, folder):
    assert "has weights of its own" in refused("--nla-continue-adapters")
    assert "Drop --nla-lora-rank" in refused(*continued(pair), *LORA)
    on_top = [*continued(pair)[:-1], *LORA, "--nla-lora-alpha", 6]
    assert "another LoRA setting" in refused(*on_top, run=folder / "continued")


def test_the_penalty_for_invented_details_needs_each_rows_text(refused, tmp_path):
    columns = {"activation_vector": tiny_vectors(8)}
    write_activations(data := tmp_path / "bare.parquet", [columns], tiny_sidecar(stage="rl"))
    assert "needs its text" in refused("--nla-data", data, "--nla-unsupported-penalty", 0.1)


def test_a_batch_that_the_copies_cannot_split_is_refused(refused, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert "do not split over 3 copies" in refused("--global-batch-size", 5)


def test_experts_under_tensor_parallelism_need_sequence_parallelism(refused, monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "2")
    experts = ["--nla-verbalizer", save_tiny_model(tmp_path / "moe", "qwen3_moe")]
    assert "needs --sequence-parallel" in refused(*experts, "--tensor-model-parallel-size", 2)


def test_a_folder_of_another_run_is_refused_by_what_differs(refused, pair, folder):
    run = folder / "full"
    assert "another verbalizer and injection" in refused("--nla-verbalizer", pair / "add", run=run)
    assert "another LoRA setting" in refused(*LORA, run=run)
    assert "another data file" in refused("--nla-data", pair / "rl_held_out.parquet", run=run)
    assert "no RL run's" in refused(run=run / "verbalizer")
