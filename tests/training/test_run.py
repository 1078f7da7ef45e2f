"""A run's folder, and what its user is told: resumes, signals, held-out figures and logs."""

import json
import re
import shutil
import signal
import subprocess
import time

import pytest

from nla_megatron import load_sidecar
from tests import launch
from tests.commands import read_json_lines
from tests.tiny import save_tiny_data, save_tiny_model
from tests.training.expected import verbalizer_loss
from tests.training.runs import Run, train_each

STEADY = ["--micro-batch-size", 4, "--lr-decay-style", "constant", "--lr", 1e-2]
SLOWER = ["--train-iters", 4, "--lr", 1e-4]
OVERRIDE = "--override-opt-param-scheduler"
CONTRADICTIONS = {
    "--nla-data {layer}": "the vectors' layer is 2, but the data says 1",
    "--nla-data {scale}": "the injection scale is 5.0, but the data says 7.0",
    "--nla-data {template}": "template is '<c>{injection_char}</c> is', but the data says '<c>",
    "--nla-data {base}": "but the data says 'org/other'",
    "--nla-role ar": "the role is 'a verbalizer', but the flags say 'a reconstructor'",
    "--nla-mode add": "the mode is 'replace', but the flags say 'add'",
    "--nla-injection-scale raw": "the injection scale is 5.0, but the flags say 'raw'",
    "--nla-extract-layer 0": "the vectors' layer is 2, but the flags say 0",
    "--nla-hf-model {other}": "the starting model is",
    "--nla-valid-data {layer}": "has block 2's vectors, but",
    "--lr 1e-4": f"learning rate was 0.01, and is now 0.0001. Repeat its flags, or add {OVERRIDE}",
    "--save {file}/av": "cannot write",
}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    changes = {
        "layer": {"extract_layer": 1},
        "scale": {"injection_scale": 7.0},
        "template": {"av_template": "<c>{injection_char}</c> was"},
        "base": {"base_model": "org/other"},
        "odd": {"rows": 91},
    }
    for name, fields in changes.items():
        save_tiny_data(folder / f"{name}.parquet", **{"base_model": str(tiny.model)} | fields)
    save_tiny_model(folder / "other", "qwen2")
    shutil.copytree(tiny.model, folder / "moved")
    return folder


@pytest.fixture(scope="module")
def runs(tiny, folder):
    def command(name, *flags):
        return [*tiny.flags, *STEADY, "--train-iters", 2, "--save", folder / name, *flags]

    files = {file.stem: file for file in folder.iterdir()} | {"file": tiny.data}
    commands = {"first": command("av")}
    commands |= {
        f: command("av", "--train-iters", 3, *f.format(**files).split()) for f in CONTRADICTIONS
    }
    bare, sharded = ["--no-save-optim", "--lr-decay-style", "linear"], "--use-distributed-optimizer"
    commands |= {
        "finished": command("av"),
        "slower": command("av", *SLOWER, OVERRIDE, "--nla-hf-model", folder / "moved"),
        "sharded": command("sharded", sharded, "--nla-injection-scale", 9),
        "sharded, slower": command("sharded", sharded, *SLOWER, OVERRIDE),
        "bare": command("bare", *bare),
        "bare, longer": command("bare", *bare, "--train-iters", 4),
        "another layer": command(
            "new", "--nla-hf-model", folder / "av", "--nla-data", files["layer"]
        ),
        "timed": command("timed", "--train-iters", 4, "--nla-save-minutes", 1e-9),
        "held out": command(
            "held", "--train-iters", 90, "--lr", 0, "--nla-valid-data", files["odd"]
        ),
        "ar": command("ar", "--nla-role", "ar", "--split", "3,1", "--nla-verbose"),
    }
    return train_each(1, folder, commands)


@pytest.mark.parametrize(("flags", "cause"), CONTRADICTIONS.items())
def test_a_resume_that_contradicts_its_run_is_refused_by_name(runs, flags, cause):
    assert cause in (runs[flags].error or "")
    assert not runs[flags].logged("lm loss")


def test_a_finished_run_says_that_no_step_is_left(runs):
    assert "no step is left" in runs["finished"].said
    assert not runs["finished"].log


@pytest.mark.parametrize("name", ["slower", "sharded, slower"])
def test_a_run_goes_on_at_another_learning_rate(runs, name):
    assert runs[name].logged("learning rate") == {3: 1e-4, 4: 1e-4}


def test_a_flag_that_beat_the_data_need_not_be_repeated(folder, runs):
    assert load_sidecar(folder / "sharded").injection_scale == 9


def test_a_run_saved_without_its_optimizer_gets_a_new_one_and_keeps_its_schedule(runs):
    assert "goes on with a new one" in runs["bare, longer"].said
    assert runs["bare, longer"].logged("learning rate") == {3: pytest.approx(0.0025), 4: 0}


def test_a_new_run_from_a_trained_model_records_its_datas_layer(folder, runs):
    assert load_sidecar(folder / "new").extract_layer == 1


def test_saves_by_the_clock_replace_each_other(folder, runs):
    assert re.findall(r"saved step (\d+)", runs["timed"].said) == ["1", "2", "3", "4"]
    assert [path.name for path in folder.glob("timed/iter_*")] == ["iter_0000004"]


def test_each_held_out_row_counts_once(tiny, folder, runs):
    records = read_json_lines(folder / "held" / "metrics.jsonl")
    early, last = (record for record in records if record["split"] == "held out")
    assert [(r["step"], r["rows"]) for r in (early, last)] == [(80, 80), (90, 91)]
    wanted = verbalizer_loss(tiny.model, folder / "odd.parquet", "replace")
    assert last["lm loss"] == pytest.approx(wanted, rel=2e-6)
    assert f"step 90, 91 held-out rows: lm loss {wanted:.3f} (shuffled: " in runs["held out"].said


def test_the_folder_gets_the_log_the_figures_and_their_plot(folder, runs):
    losses = runs["first"].logged("lm loss") | runs["slower"].logged("lm loss")
    records = read_json_lines(folder / "av" / "metrics.jsonl")
    assert {r["step"]: r["lm loss"] for r in records} == pytest.approx(losses, rel=1e-6)
    assert (folder / "av" / "curves.png").read_bytes().startswith(b"\x89PNG")
    log = (folder / "av" / "megatron.log").read_text()
    assert Run(log).logged("lm loss") == losses
    assert "hidden_size" in log


def test_megatrons_lines_are_printed_only_on_request(runs):
    assert len(runs["first"].log.splitlines()) == 2
    assert "training a verbalizer of block 2" in runs["first"].said
    assert re.search(r"step 1 of 2, lm loss \S+, \d+:\d+ left", runs["first"].said)
    assert "hidden_size" in runs["ar"].log


def test_only_a_log_loss_has_a_perplexity(runs):
    named = set(re.findall(r"\| ([a-z ]+) PPL", runs["held out"].log + runs["ar"].log))
    assert named == {"lm loss", "shuffled lm loss"}
    assert runs["ar"].evaluated("shuffled fve")


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_saves_the_last_whole_step(tiny, tmp_path, ranks, number):
    flags = [*tiny.flags, *STEADY, "--train-iters", 10**5, "--num-workers", 1, "--nla-fp32"]
    flags += ["--save", tmp_path, "--pipeline-model-parallel-size", ranks]
    command = ["-m", "nla_megatron", "train", *map(str, flags)]
    python, needs = launch.interpreter()
    command = [python, *(launch.torchrun_arguments(2, *command) if ranks > 1 else command)]
    metrics, pipes = tmp_path / "metrics.jsonl", {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=launch.environment(**needs), **pipes) as process:
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.01)
        process.send_signal(number)
        said = process.communicate(timeout=120)[1]
    assert "stopped. Repeat the command" in said
    step = json.loads(metrics.read_text().splitlines()[-1])["step"]
    assert f"saved step {step:,} in {tmp_path}" in said
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == str(step)
    assert process.returncode == (130 if ranks == 1 else 1)


def test_a_save_that_the_disk_refuses_is_one_line_that_says_what_is_kept(tiny, folder, runs):
    limited = "import resource as r, sys; r.setrlimit(r.RLIMIT_FSIZE, (250_000,) * 2)"
    code = f"{limited}; from nla_megatron.cli import main; main(sys.argv[1:])"
    flags = [*tiny.flags, *STEADY, "--train-iters", 5, OVERRIDE]
    shutil.copytree(folder / "timed", copy := folder / "full")
    done = launch.python("-c", code, "train", *flags, "--save", copy, "--nla-fp32", check=False)
    assert "Traceback" not in done.stderr
    line = done.stderr.splitlines()[-1]
    assert f"error: cannot write {copy}: " in line
    assert line.endswith(f"{copy}/iter_0000004 is kept: repeat the command to go on from there.")
