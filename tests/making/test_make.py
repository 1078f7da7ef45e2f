"""`make`, in real processes, on a tiny model. It is too small to learn, and must say so."""

import json
import random
import re
import shlex
import subprocess
import time
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from nla_megatron.data.activations import open_activations
from nla_megatron.data.checkpoint_folder import tracked_step
from nla_megatron.data.report_file import read_report
from nla_megatron.data.row_readers import LAYER, TEXT
from nla_megatron.data.sidecar_files import load_sidecar
from tests import launch
from tests.adapters import save_adapter
from tests.commands import read_json_lines
from tests.labelling.service import ASK, describe, serving
from tests.tiny import save_tiny_model

RECIPE = """--texts=256 --text-tokens=12 --vectors-per-text=2 --shortest-label=1 --longest-label=3
--explanation-tokens=6 --train-batch=4 --train-steps=3 --rl-batch=2 --group-size=2 --rl-steps=2
--report-rows=24 --report-seconds=0 --nla-fp32""".split()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("make") / "model", num_hidden_layers=2)


def make(model, output, *flags, corpus=()):
    words = ["-m", "nla_megatron", "make", model, *corpus, "--output", output, *RECIPE, *flags]
    return list(map(str, words))


def commands_in(stderr):
    lines = (line.partition("$ nla-megatron ")[2] for line in stderr.splitlines())
    return [shlex.split(line) for line in lines if line]


def value_of(command, flag):
    return command[command.index(flag) + 1]


def documents_in(path):
    data = open_activations(path)
    return {data.value("doc_id", row) for row in range(len(data))}


def save_corpus(path, count):
    draw = random.Random(0)
    texts = ("".join(draw.choices("abcdefgh", k=12)) for _ in range(count))
    path.write_text("\n".join(json.dumps({"body": text}) for text in texts))
    return path


@pytest.fixture(scope="module")
def killed(model, tmp_path_factory):
    """A run that is killed after rl's first checkpoint, and then continued."""
    output = tmp_path_factory.mktemp("killed") / "pair"
    flags = ["--minutes=30", "--rl-steps=4", "--rl-flags=--eval-interval=2", "--checkpoint=best"]
    arguments = make(model, output, *flags, "--shortest-cut=1")
    python, needs = launch.interpreter()
    said = []
    with subprocess.Popen(
        [python, *arguments], env=launch.environment(**needs), stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr:
            said.append(line)
            if f"saved step 2 in {output / 'rl'}" in line:
                process.kill()
    assert process.returncode == -9, "".join(said)
    assert not (output / "report").exists()
    again = launch.python(*arguments)
    return SimpleNamespace(output=output, arguments=arguments, first="".join(said), again=again)


def test_a_killed_run_goes_on_from_its_last_checkpoint_and_repeats_no_step(killed):
    first, again = (commands_in(said) for said in (killed.first, killed.again.stderr))
    assert [command[0] for command in first] == ["extract", "train", "train", "rl"]
    assert [command[0] for command in again] == ["rl", "evaluate", "explore"]
    assert "after step 2" in killed.again.stderr
    steps = [record["step"] for record in read_json_lines(killed.output / "rl" / "metrics.jsonl")]
    assert steps == [1, 2, 3, 4]
    before, after = (float(value_of(rl, "--nla-minutes")) for rl in (first[-1], again[0]))
    assert 28 < after < before


def test_the_subject_writes_texts_that_differ_and_start_with_a_capital(killed):
    texts = [row["text"] for row in read_json_lines(killed.output / "texts" / "00000.jsonl")]
    assert len(set(texts)) == 256
    assert all(text[0].isupper() for text in texts)


def test_the_reconstructor_records_that_its_labels_showed_white_space(killed):
    assert load_sidecar(killed.output / "rl" / "reconstructor").shows_whitespace


def test_no_step_reads_a_document_of_the_report(killed):
    *_, evaluate, _ = commands_in(killed.again.stderr)
    reported = documents_in(evaluate[1])
    assert len(reported) == read_report(killed.output / "report").vectors.documents
    for command in commands_in(killed.first)[1:]:
        train, valid = (
            documents_in(value_of(command, f"--nla-{x}")) for x in ("data", "valid-data")
        )
        assert valid
        assert len(train | valid | reported) == len(train) + len(valid) + len(reported)


def test_rl_reads_no_document_that_either_half_was_trained_on(killed):
    *trained, unseen = (
        documents_in(value_of(command, "--nla-data")) for command in commands_in(killed.first)[1:]
    )
    assert len(unseen) > 10
    assert not unseen & set.union(*trained)


def test_the_last_line_says_that_the_pair_is_no_better_than_its_floors(killed):
    assert "no better than explanations of other vectors" in killed.again.stderr.splitlines()[-1]
    assert "ignores_vector" in killed.again.stdout


def test_the_pair_to_explore_is_the_best_one_and_was_the_one_judged(killed):
    *_, evaluate, explore = commands_in(killed.again.stderr)
    best = json.loads((killed.output / "rl" / "rl.json").read_text())["best"]["step"]
    wanted = killed.output / (f"rl/verbalizer/iter_{best:07d}" if best else "av")
    assert explore[1] == value_of(evaluate, "--verbalizer") == str(wanted)


def test_a_finished_run_only_repeats_its_findings_and_another_recipe_is_refused(killed):
    repeated = launch.python(*killed.arguments)
    assert [command[0] for command in commands_in(repeated.stderr)] == ["explore"]
    refused = launch.python(*killed.arguments, "--kl-weight=0.5", check=False)
    assert "--kl-weight was 0.01 and is now 0.5" in refused.stderr


def test_two_ranks_make_one_pair_for_several_layers_with_the_subjects_continuations(
    model, tmp_path
):
    flags = "--layer=0,1", "--continuation-share=0.1", "--continuation-tokens=2", "--rl-steps=1"
    done = launch.torchrun(2, *make(model, tmp_path / "pair", *flags))
    assert done.stderr.count("on 2 rank(s)") == 3
    for layer in (0, 1):
        assert read_report(tmp_path / "pair" / "report" / f"layer-{layer}").vectors.layer == layer
    rl = next(command for command in commands_in(done.stderr) if command[0] == "rl")
    for flag in ("--nla-data", "--nla-valid-data"):
        data = open_activations(value_of(rl, flag))
        assert {data.value(LAYER, row) for row in range(len(data))} == {0, 1}
    responses = pq.read_table(tmp_path / "pair" / "data" / "av_sft.parquet")["response"]
    assert 0.02 < sum(" -> " in x for x in responses.to_pylist()) / len(responses) < 0.2


def test_a_corpus_and_a_labeller_are_used_and_all_weights_can_be_trained(model, tmp_path):
    corpus, output = save_corpus(tmp_path / "corpus.jsonl", 300), tmp_path / "pair"
    with serving(describe) as server:
        flags = ["--text-column=body", "--labeller=big", f"--api-base={server.url}"]
        flags += [f"--label-flags=--instruction {ASK!r}", "--lora-rank=0", "--rl-steps=1"]
        done = launch.python(*make(model, output, *flags, corpus=[corpus]))
    assert "from 256 documents" in done.stderr
    assert not (output / "texts").exists()
    row = pq.read_table(output / "labelled" / "av_sft.parquet").to_pylist()[0]
    assert f"about [{row[TEXT]}]" in row["response"]
    assert not load_sidecar(output / "rl" / "reconstructor").shows_whitespace
    assert "together: all weights" in done.stderr
    assert tracked_step(output / "rl" / "verbalizer") == 1


def test_an_adapter_whose_base_is_named_is_the_subject_and_the_labeller(model, tmp_path):
    config = save_adapter(tuned := tmp_path / "tuned", model) / "adapter_config.json"
    elsewhere = {"base_model_name_or_path": "/cluster/base"}
    config.write_text(json.dumps(json.loads(config.read_text()) | elsewhere))
    flags = ["--nla-adapter-base", model, "--labeller", tuned, "--rl-steps=1"]
    flags += [f"--label-flags=--instruction {ASK!r} --stop=e", "--explanation-tokens=100"]
    done = launch.python(*make(tuned, tmp_path / "pair", *flags))
    commands = commands_in(done.stderr)
    assert len(commands) == 7
    assert all(f"--nla-adapter-base={tuned}={model}" in command for command in commands)
    assert "kl_recovered" in read_report(tmp_path / "pair" / "report").figures


def test_train_and_rl_end_when_their_time_does_and_at_their_schedules_end(killed, tmp_path):
    _, train, _, rl = commands_in(killed.first)
    endless = ["--train-iters=100000", "--eval-interval=100001", "--nla-minutes=0.1"]
    for command in (train, [*rl, "--nla-patience=100000"]):
        start, run = time.monotonic(), tmp_path / command[0]
        said = launch.python("-m", "nla_megatron", *command, *endless, "--save", run).stderr
        assert 5 < time.monotonic() - start < 90
        assert "as many of them as fit in 0.1 minutes" in said
    assert re.search(r"step 1 of .*, 0:00:0[0-6] left", said)
    *steps, held_out = read_json_lines(tmp_path / "train" / "metrics.jsonl")
    assert held_out["step"] == len(steps) == tracked_step(tmp_path / "train")
    if len(steps) > 20:  # a busy machine may not get past the warm-up
        assert steps[-1]["learning rate"] < 0.2 * float(value_of(train, "--lr"))
    more = [*train, *endless, "--nla-minutes=0.001", "--save", tmp_path / "train"]
    launch.python("-m", "nla_megatron", *more)
    assert tracked_step(tmp_path / "train") == len(steps) + 1
    last = len(read_json_lines(tmp_path / "rl" / "metrics.jsonl"))
    assert read_json_lines(tmp_path / "rl" / "held_out.jsonl")[-1]["step"] == last
    assert tracked_step(tmp_path / "rl" / "verbalizer") == last


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--minutes=0.05", "--minutes 0.05 is too little to learn anything"),
        ("--lora-rank=900000000", "does not fit: training both halves needs about"),
        ("--layer=2", "--layer 2 is not one of the model's blocks, 0 to 1"),
        ("--longest-label=7", "a label may have 7 tokens"),
        ("--text-column=body", "the corpus has 20 documents, and make needs at least 256"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(model, tmp_path, flag, message):
    corpus = [save_corpus(tmp_path / "few.jsonl", 20)] if "column" in flag else []
    refused = launch.python(*make(model, tmp_path / "pair", flag, corpus=corpus), check=False)
    assert refused.returncode == 1
    assert message in refused.stderr.splitlines()[-1]
    assert not (tmp_path / "pair").exists()
