"""RL runs that share a folder, depend on each other, or go wrong slowly."""

import contextlib
import json
import math
import shutil
import subprocess
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.row_readers import TEXT
from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.rl.held_out import unsupported_share
from nla_megatron.rl.rollout import Rollout
from nla_megatron.weights.model_source import open_model
from tests import launch
from tests.commands import read_json_lines, run_all
from tests.reference import block_output, load_reference
from tests.rl.test_rl import LORA, SHORT, best_of, flags, own, steps_in
from tests.rl.toy_pair import vectors_of
from tests.tiny import AR_TEMPLATE, save_tiny_data, tiny_sidecar

OFTEN = ["--nla-save-minutes", 1e-9]
POOLED = """
from multiprocessing import get_context
from beside import WEIGHT

def one(length):
    return WEIGHT * length

def reward(rollouts, rewards):
    found = []
    for method in ("fork", "spawn"):
        with get_context(method).Pool(2) as pool:
            found.append(pool.map(one, [rollout.length for rollout in rollouts]))
    return [forked + spawned for forked, spawned in zip(*found)]
"""


def rl(*arguments, check=True):
    return launch.python("-m", "nla_megatron", "rl", *arguments, check=check, timeout=300)


def last_line(done):
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def test_what_was_trained_on_a_stopped_runs_half_outlives_that_runs_resumption(pair, tmp_path):
    arguments = flags(pair, run := tmp_path / "run", *SHORT, "--eval-interval", 99)
    assert rl(*arguments, *own("terminated"), check=False).returncode == 143
    data = ["--nla-data", save_tiny_data(tmp_path / "av.parquet"), "--train-iters", 1]
    adapting = ["--nla-hf-model", run / "verbalizer", *data, *LORA, "--save", tmp_path / "lora"]
    launch.python("-m", "nla_megatron", "train", *adapting, "--nla-fp32")
    more = flags(pair, tmp_path / "more", *SHORT, "--train-iters", 1, "--nla-reconstructor")
    commands = {"more": ["rl", *more, run / "reconstructor"], "resumed": ["rl", *arguments]}
    run_all(tmp_path, 1, commands)
    assert steps_in(run) == {3, 6}
    assert open_model(tmp_path / "lora").base.checkpoint.name == "iter_0000003"


@contextlib.contextmanager
def paused_in_step_2(arguments, gate):
    python, needs = launch.interpreter()
    command = [python, "-m", "nla_megatron", "rl", *map(str, [*arguments, *own("waiting")])]
    with subprocess.Popen(command, env=launch.environment(**needs, GATE=str(gate))) as process:
        while not gate.exists():
            assert process.poll() is None
            time.sleep(0.05)
        try:
            yield
        finally:
            gate.unlink()
    assert process.returncode == 0


def test_a_second_job_is_refused_and_a_reader_keeps_its_checkpoint(pair, tmp_path):
    arguments = flags(pair, run := tmp_path / "run", *SHORT, *OFTEN, "--eval-interval", 99)
    with paused_in_step_2(arguments, tmp_path / "gate"):
        assert f"another job is writing {run}" in last_line(rl(*arguments, check=False))
        reading = open_model(run / "verbalizer")
    assert reading.checkpoint.name == "iter_0000001"
    assert {p.name for p in run.glob("verbalizer/iter_*")} == {"iter_0000001", "iter_0000006"}
    assert (reading.checkpoint / ".metadata").exists()


def test_a_last_evaluation_that_fails_loses_no_step_and_is_made_up_for(pair, tmp_path):
    arguments = flags(pair, run := tmp_path / "run", *SHORT)
    assert rl(*arguments, *own("breaking_the_last_evaluation"), check=False).returncode
    assert json.loads((run / "rl.json").read_text())["step"] == 6
    rl(*arguments)
    assert [line["step"] for line in read_json_lines(run / "held_out.jsonl")] == [0, 3, 6]
    assert len(read_json_lines(run / "metrics.jsonl")) == 6


def test_a_run_whose_answers_are_all_malformed_stops_with_the_cause(pair, tmp_path):
    arguments = flags(pair, tmp_path, *SHORT, "--train-iters", 50, "--nla-max-new-tokens", 2)
    said = last_line(done := rl(*arguments, check=False))
    assert done.returncode == 1
    assert "for 10 steps, no answer closed its <explanation> tag" in said
    assert "the pair that the run started from" in said


def test_after_a_collapse_the_last_good_checkpoint_stays(pair, tmp_path):
    arguments = flags(pair, tmp_path, *SHORT, *OFTEN, "--eval-interval", 99, "--nla-patience", 3)
    said = last_line(rl(*arguments, "--train-iters", 50, *own("collapsing"), check=False))
    assert "got the same reward" in said
    assert str(tmp_path / "verbalizer" / "iter_0000003") in said
    assert steps_in(tmp_path) == {3, 5}


def test_the_best_checkpoint_stays_beside_the_latest(pair, tmp_path):
    steps = "--global-batch-size 8 --train-iters 24 --eval-interval 6 --lr 1e-3".split()
    done = rl(*flags(pair, tmp_path, *steps, "--nla-eval-rows", 96, *own("ruinous")))
    assert 0 < (best := best_of(tmp_path)) < 24
    assert steps_in(tmp_path) == {best, 24}
    assert f"is that of step {best}: {tmp_path}/verbalizer/iter_" in last_line(done)


def test_a_reward_may_import_the_file_beside_it_and_use_a_pool(pair, tmp_path):
    (tmp_path / "beside.py").write_text("WEIGHT = 0.5")
    (tmp_path / "my-reward.py").write_text(POOLED)
    one_step = [*SHORT, "--train-iters", 1]
    rl(*flags(pair, tmp_path / "a", *one_step, "--nla-reward", f"{tmp_path}/my-reward.py:reward"))
    rl(*flags(pair, tmp_path / "b", *one_step, *own("by_length")))
    assert read_json_lines(tmp_path / "a/metrics.jsonl") == read_json_lines(
        tmp_path / "b/metrics.jsonl"
    )


def test_folders_of_one_name_are_two_runs_in_wandb(pair, tmp_path):
    pytest.importorskip("wandb")
    runs = {layer: tmp_path / layer / "run" for layer in ("layer12", "layer20")}
    quick = [*SHORT, "--train-iters", 1, "--wandb-project", "p"]
    run_all(tmp_path, 1, {name: ["rl", *flags(pair, run, *quick)] for name, run in runs.items()})
    assert len({file.name for file in tmp_path.rglob("run-*.wandb")}) == 2


@pytest.mark.parametrize("sign", ["", " \\n"])
def test_an_evaluation_gives_the_quote_floor_and_greedy_beside_sampled(pair, tmp_path, sign):
    pair = shutil.copytree(pair, tmp_path / "pair")
    if sign:
        save_sidecar(replace(load_sidecar(pair / "ar"), shows_whitespace=True), pair / "ar")
    texts = [f"It was {'abcd'[row % 4]}" + "\n" * (row < 6) for row in range(16)]
    columns = {"activation_vector": vectors_of(16, 3)[0], "detokenized_text_truncated": texts}
    write_activations(data := tmp_path / "held.parquet", [columns], tiny_sidecar(stage="rl"))
    run = flags(pair, tmp_path / "run", *SHORT, "--nla-eval-rows", 16, "--nla-valid-data", data)
    said = rl(*run, "--train-iters", 1).stderr
    figures = read_json_lines(tmp_path / "run" / "held_out.jsonl")[0]
    samples = read_json_lines(tmp_path / "run" / "samples" / "step_0000000.jsonl")

    tokenizer = transformers.AutoTokenizer.from_pretrained(pair / "ar")
    quotes = []
    for text, sample in zip(texts, samples, strict=True):
        ids, count = tokenizer.encode(text), len(tokenizer.encode(sample["explanation"]))
        quotes.append(tokenizer.decode(ids[len(ids) - count :]).replace("\n", sign).strip())
    reader, vectors = pair / "ar", torch.tensor(columns["activation_vector"])
    greedy = [sample["greedy_explanation"] for sample in samples]
    assert figures["quote fve"] == pytest.approx(plain_fve(reader, quotes, vectors), abs=1e-3)
    assert figures["greedy fve"] == pytest.approx(plain_fve(reader, greedy, vectors), abs=1e-3)
    assert greedy != [sample["explanation"] for sample in samples]
    assert f"(greedy: {figures['greedy fve']:.3f}, quote: {figures['quote fve']:.3f}" in said


def plain_fve(folder, explanations, vectors):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), load_reference(folder)
    prompts = [tokenizer.encode(AR_TEMPLATE.format(explanation=text)) for text in explanations]
    states = torch.stack([block_output(model, ids, 2)[-1] for ids in prompts])
    found = F.normalize(states @ load_file(folder / "value_head.safetensors")["weight"].T)
    wanted = F.normalize(vectors)
    return 1 - ((found - wanted).square().mean() / wanted.var(0, correction=0).mean()).item()


def test_the_unsupported_share_counts_the_details_that_each_text_lacks():
    said = {"It is about Oslo in 1994.": "Oslo, 1952", "No detail.": "", 'It says "hi".': "Hi!"}
    rollouts = [Rollout({TEXT: text}, None, [], e, e, True) for e, text in said.items()]
    assert unsupported_share(rollouts) == pytest.approx(1 / 3)
    assert math.isnan(unsupported_share(rollouts[1:2]))
