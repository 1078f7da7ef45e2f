"""What a user typed is used or refused, and a run says whether it worked."""

import json
import re
import shutil

import pytest

from nla_megatron import load_sidecar
from nla_megatron.data.atomic import holding
from nla_megatron.errors import InputError
from nla_megatron.flag_files import FlagFileParser
from tests import launch
from tests.commands import read_json_lines
from tests.tiny import save_tiny_data
from tests.training.runs import train_each

STEADY = ["--micro-batch-size", 4, "--lr-decay-style", "constant", "--lr", 1e-2]
OVERRIDE = "--override-opt-param-scheduler"


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("settings"), {"base_model": str(tiny.model)}
    save_tiny_data(folder / "av.parquet", 64, **base)
    save_tiny_data(folder / "twin.parquet", 64, **base)
    save_tiny_data(folder / "twin_held_out.parquet", 12, **base)
    save_tiny_data(folder / "fewer.parquet", 60, **base)
    save_tiny_data(folder / "scale.parquet", 64, injection_scale=7.0, **base)
    save_tiny_data(folder / "layer.parquet", 40, extract_layer=1, injection_scale=7.0, **base)
    return folder


@pytest.fixture(scope="module")
def runs(tiny, folder):
    def command(name, *flags, data="av", model=("--nla-hf-model", tiny.model)):
        files = ["--nla-data", folder / f"{data}.parquet", "--save", folder / name]
        return [*model, *files, *STEADY, *flags]

    two, stop = ["--train-iters", 2], ["--exit-interval", 4]
    from_av = {"model": ("--nla-hf-model", folder / "av")}
    loading = {"model": ("--load", folder / "av", "--finetune")}
    deeper = ["--nla-role", "ar", "--nla-extract-layer", 2]
    commands = {
        "av": command("av", *two),
        "dropout": command("dropout", *two, "--hidden-dropout", 0.1),
        "100": command("100", *two, "--eval-iters", 100, "--micro-batch-size", 1, "--split", "1,1"),
        "seed": command("av", "--train-iters", 3, OVERRIDE, "--seed", 5),
        "rows": command("av", "--train-iters", 3, OVERRIDE, data="fewer"),
        "twin": command("twin", *two, "--lr", 0, "--nla-injection-scale", 1e-6, data="twin"),
        "own layer": command("own layer", *two, data="scale", **from_av),
        "other layer": command("other layer", *two, data="layer", **from_av),
        "ar": command("ar", *two, *deeper),
        "new ar": command("new ar", *two, *deeper, data="fewer"),
        "ar again": command(
            "ar again", *two, *deeper, data="fewer", model=("--nla-hf-model", folder / "ar")
        ),
        "finetune": command("finetune", "--train-iters", 6, *stop, **loading),
        "finetune again": command("finetune", "--train-iters", 6, **loading),
        "in place": command("av", *two, **loading),
    }
    for name, size in (("doubled", 8), ("halved", 2)):
        commands[f"before {name}"] = command(name, *stop)
        commands[name] = command(name, "--micro-batch-size", size)
    return train_each(1, folder, commands)


def test_a_flag_that_is_typed_with_megatrons_default_value_counts(folder, runs):
    assert runs["dropout"].logged("lm loss")[1] != runs["av"].logged("lm loss")[1]
    assert read_json_lines(folder / "100" / "metrics.jsonl")[-1]["rows"] == 32
    assert "eval_iters ...................................... 100" in (
        (folder / "100" / "megatron.log").read_text()
    )


@pytest.mark.parametrize(("name", "cause"), [("seed", "another seed"), ("rows", "another data")])
def test_a_resume_with_another_seed_or_other_rows_is_refused(runs, name, cause):
    assert cause in runs[name].error


@pytest.mark.parametrize(("name", "steps"), [("doubled", 4 + 48 // 8), ("halved", 4 + 48 // 2)])
def test_an_epoch_that_is_resumed_with_another_batch_size_is_one_epoch(runs, name, steps):
    last = re.findall(r"iteration +(\d+)/.* consumed samples: +(\d+)", runs[name].log)[-1]
    assert last == (str(steps), "64")


def test_a_stopped_finetune_goes_on_where_it_was_and_never_overwrites_its_start(folder, runs):
    assert list(runs["finetune again"].logged("lm loss")) == [5, 6]
    steps = [line["step"] for line in read_json_lines(folder / "finetune" / "metrics.jsonl")]
    assert steps == [1, 2, 3, 4, 5, 6]
    assert "--finetune would start again at step 1" in runs["in place"].error


def test_the_held_out_file_is_found_and_vectors_that_tell_nothing_get_a_warning(runs):
    assert "step 2, 12 held-out rows" in runs["twin"].said
    assert "does as well with shuffled vectors" in runs["twin"].said


def test_on_another_layer_the_datas_scale_beats_the_models_and_the_run_says_so(folder, runs):
    for name, scale, winner in [("own layer", 5, "model's"), ("other layer", 7, "data's")]:
        assert load_sidecar(folder / name).injection_scale == scale
        assert (
            f"5.0 in the model, and 7.0 in the data. This run uses the {winner}" in runs[name].said
        )


def test_a_trained_reconstructor_takes_its_baseline_from_its_new_data(folder, runs):
    was, wanted, now = (load_sidecar(folder / n).fve_baseline for n in ("ar", "new ar", "ar again"))
    assert now == wanted != was


def test_a_second_job_on_one_folder_is_refused(tiny, tmp_path):
    with holding(tmp_path / "run"):
        [run] = train_each(1, tmp_path, {"second": [*tiny.flags, "--save", tmp_path]}).values()
    assert f"another job is writing {tmp_path}" in run.error


def test_a_second_ctrl_c_during_a_save_is_one_line(tiny, folder, runs, tmp_path):
    code = """
import sys
from torch.distributed.checkpoint import FileSystemWriter
from nla_megatron.cli import main
def finish(*arguments, **options):
    raise KeyboardInterrupt
FileSystemWriter.finish = finish
main(sys.argv[1:])"""
    run = shutil.copytree(folder / "av", tmp_path / "run")
    flags = ["--nla-data", folder / "av.parquet", *STEADY, "--train-iters", 3, OVERRIDE]
    done = launch.python("-c", code, "train", *flags, "--save", run, "--nla-fp32", check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False)
    assert f"stopped during a save. {run}/iter_0000002 is kept" in done.stderr.splitlines()[-1]


def test_a_record_from_a_later_release_is_refused(tiny, folder, runs, tmp_path):
    run = shutil.copytree(folder / "av", tmp_path / "run")
    (run / "run.json").write_text(json.dumps({"format_version": 99}))
    [later] = train_each(1, tmp_path, {"later": [*tiny.flags, "--save", run]}).values()
    assert "from a later release" in later.error


def test_the_help_is_short_and_names_only_real_flags():
    short, whole = (
        launch.python("-m", "nla_megatron", "train", flag).stdout for flag in ("-h", "--help-all")
    )
    assert len(short.splitlines()) < 150 < 2000 < len(whole.splitlines())
    flags = {line.split()[0] for line in short.splitlines() if line.startswith("  --")}
    assert {"--nla-data", "--lr", "--help-all"} <= flags <= set(whole.replace(",", " ").split())


@pytest.mark.parametrize(
    "line",
    [
        "--save run#2 # a comment, with an apostrophe's risk",
        "--save 'a # b' --name \"it's\" --path a\\ b",
        "--save ~/run --data $HOME/x \"$HOME\"/y '$HOME' --at=\\$HOME",
        "--lr 1e-4 \\",
        "   ",
    ],
)
def test_a_line_of_a_flags_file_reads_as_in_a_shell(line):
    printed = launch.run(["bash", "-c", f'for word in {line}\n\ndo echo "$word"; done']).stdout
    assert FlagFileParser().convert_arg_line_to_args(line) == printed.splitlines()


@pytest.mark.parametrize("line", ["--save it's", "--save C:\\runs\\", "--save $NOT_SET_ANYWHERE"])
def test_a_line_that_a_shell_would_misread_gets_a_message(line):
    with pytest.raises(InputError, match="cannot read this line of a flags file"):
        FlagFileParser().convert_arg_line_to_args(line)
