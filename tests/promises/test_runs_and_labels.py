"""The runs, adapters, answer stores and saved views of release 0aa81eb open, whole."""

import json
import shutil

import httpx
import pytest
import torch
from safetensors.torch import load_file

from nla_megatron.weights.model_source import open_model
from tests.commands import assert_close, read_json_lines, run_all, run_here
from tests.labelling.service import ASK, files_of, save_extraction, serving
from tests.promises.releases import run_in_release, unpack
from tests.rl.toy_pair import save_pair
from tests.serving.servers import running
from tests.tiny import save_tiny_data, save_tiny_model
from tests.training.runs import train_each

RELEASE = "0aa81eb"
LORA = ["--nla-lora-rank", 4]
TRAININGS = {"full": [], "lora av": LORA, "lora ar": [*LORA, "--nla-role=ar"]}
RL_RUNS = {"rl full": [], "rl lora": LORA}


def training(old, name, save, steps):
    flags = ["--nla-hf-model", old / "base", "--nla-data", old / "av.parquet", "--save", save]
    flags += "--micro-batch-size 4 --lr 1e-2 --lr-decay-style constant --eval-interval 9".split()
    return [
        "train",
        *flags,
        "--override-opt-param-scheduler",
        "--train-iters",
        steps,
        *TRAININGS[name],
    ]


def rl(old, name, save, steps):
    flags = ["--nla-verbalizer", old / "pair/replace", "--nla-reconstructor", old / "pair/ar"]
    flags += "--global-batch-size 4 --nla-group-size 4 --nla-max-new-tokens 6 --lr 1e-3".split()
    flags += ["--nla-data", old / "pair/rl.parquet", "--nla-eval-rows", 8, "--save", save]
    return ["rl", *flags, "--train-iters", steps, *RL_RUNS[name]]


def labelling(old, service, output):
    flags = ["--labeller=big", f"--api-base={service.url}", "--instruction", ASK]
    return ["label", old / "texts", "--output", output, "--answers", old / "answers.sqlite", *flags]


def readings(old, to):
    greedy = [f"{old / 'av.parquet'}@[:6]", "--temperature=0", "--max-new-tokens=6"]
    commands = {}
    for av, ar in [("lora av", "lora ar"), ("peft av", "peft ar")]:
        output = ["--reconstructor", old / ar, "--output", to / f"{av}.jsonl"]
        commands[f"{av} says"] = ["explain", old / av, *greedy, *output]
    return commands


@pytest.fixture(scope="module")
def service():
    with serving() as service:
        yield service


@pytest.fixture(scope="module")
def old(tmp_path_factory, service):
    """Each run is copied after 2 steps, and the release then takes it on to 4."""
    old = unpack(RELEASE, tmp_path_factory.mktemp("release"))
    save_tiny_data(old / "av.parquet", base_model=str(save_tiny_model(old / "base")))
    save_tiny_data(old / "av_held_out.parquet", 8)  # which that release's `train` left alone
    save_pair(old / "pair")
    save_extraction(old / "texts", [f"text {number}" for number in range(12)])
    commands = {}
    for name in TRAININGS | RL_RUNS:
        for steps in (2, 4):
            command = rl if name in RL_RUNS else training
            commands[f"{name} {steps}"] = command(old, name, old / name, steps)
            commands.setdefault(f"copy {name}", ["copy", old / name, old / f"{name} at 2"])
    on_rl = ["--nla-hf-model", old / "rl full at 2/verbalizer", "--nla-data", old / "av.parquet"]
    text = ["--text=A text.", "--reconstructor", old / "lora ar", "--max-new-tokens=4"]
    commands |= {
        "on rl": ["train", *on_rl, *LORA, "--train-iters=1", "--save", old / "on rl"],
        "peft av": ["convert", old / "lora av", old / "peft av"],
        "peft ar": ["convert", old / "lora ar", old / "peft ar"],
        "text": ["explain", old / "lora av", *text, "--output", old / "text.jsonl"],
        "view": ["view", old / "base", old / "text.jsonl", old / "view.jsonl"],
        "label": labelling(old, service, old / "labelled"),
    }
    run_in_release(old, commands | readings(old, old))
    return old


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    new = tmp_path_factory.mktemp("today")
    # As if a signal had saved it, so that the release would not have kept it.
    record = old / "rl full at 2" / "rl.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"keep": False}))
    commands = {name: rl(old, name, old / f"{name} at 2", 4) for name in RL_RUNS}
    commands["peft av"] = ["convert", old / "lora av", new / "peft av"]
    run_all(new, 1, commands | readings(old, new))
    resumes = {name: training(old, name, old / f"{name} at 2", 4)[1:] for name in TRAININGS}
    runs = train_each(1, new, resumes)
    assert [run.error for run in runs.values()] == [None] * len(runs)
    return new


def assert_has_all_of(was, now):
    assert was
    for before, after in zip(was, now, strict=True):
        before.pop("format_version")
        assert_close({name: after[name] for name in before}, before, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", TRAININGS | RL_RUNS)
def test_a_run_goes_on_as_the_release_would_have_and_keeps_its_figures(old, new, name):
    for file in ["metrics.jsonl", *["held_out.jsonl"] * (name in RL_RUNS)]:
        was, now = (read_json_lines(old / run / file) for run in (name, f"{name} at 2"))
        assert was[-1]["step"] == 4
        assert_has_all_of(was, now)


def test_resuming_a_run_keeps_the_checkpoint_that_an_adapter_was_trained_on(old, new):
    assert open_model(old / "on rl").base.checkpoint.name == "iter_0000002"


@pytest.mark.parametrize("name", ["lora av", "peft av"])
def test_adapters_explain_and_score_as_they_did(old, new, name):
    assert_has_all_of(*(read_json_lines(folder / f"{name}.jsonl") for folder in (old, new)))


def test_a_checkpoint_of_adapters_exports_the_same_tensors(old, new):
    was, now = (load_file(f / "peft av" / "adapter_model.safetensors") for f in (old, new))
    torch.testing.assert_close(now, was, rtol=0, atol=0)


def test_stored_answers_give_the_same_labels_and_are_not_asked_for_again(old, service, tmp_path):
    assert service.calls
    service.calls.clear()
    run_here(*labelling(old, service, tmp_path / "labelled"))
    assert not service.calls
    was, now = files_of(old / "labelled"), files_of(tmp_path / "labelled")
    assert set(now) == set(was)
    for name in was:
        for before, after in zip(was[name], now[name], strict=True):
            assert before.items() <= after.items()


def test_a_saved_view_opens_with_its_explanations_scores_and_text(old, tmp_path):
    saved = shutil.copy(old / "view.jsonl", tmp_path)
    with running(tmp_path, "explore", old / "lora av", "--nla-fp32", cold=False) as server:
        url, content = f"{server.url}/api/open", (tmp_path / saved).read_bytes()
        page = json.loads(httpx.post(url, content=content, timeout=600).text.splitlines()[-1])
    shown = ["token", "explanation", "cosine"]
    assert [[r[name] for name in shown] for r in page["records"]] == [
        [r[name] for name in shown] for r in read_json_lines(old / "view.jsonl")
    ]
    assert len(page["source"]["ids"]) == len("A text.")
