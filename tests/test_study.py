"""The walk-through's chain of commands, on a tiny model."""

import random

import torch

from tests.commands import read_json_lines, run_all
from tests.reference import load_reference
from tests.tiny import TEMPLATE, save_tiny_model, tiny_tokenizer


def save_labeller(folder, draw):
    """It answers a text with the last letter."""
    model, tokenizer = load_reference(save_tiny_model(folder)), tiny_tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(120):
        texts = ["".join(draw.choices("abcd", k=8 + step % 5)) for _ in range(16)]
        chats = [f"<s>user\n{text}</s><s>assistant\n{text[-1]}</s>" for text in texts]
        tokens = torch.tensor(tokenizer(chats).input_ids)
        labels = torch.where(torch.arange(tokens.shape[1]) < tokens.shape[1] - 2, -100, tokens)
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def test_each_command_of_a_study_takes_what_the_one_before_wrote(tmp_path):
    model, draw = save_tiny_model(tmp_path / "base"), random.Random(0)
    data, labelled, run = (tmp_path / name for name in ("data", "labelled", "run"))
    lines = ("".join(draw.choices("abcd", k=12)) for _ in range(512))
    (text := tmp_path / "text.txt").write_text("\n".join(lines))

    def train(role, steps):
        files = ["--nla-hf-model", model, "--nla-data", labelled / f"{role}_sft.parquet"]
        flags = f"--micro-batch-size 8 --train-iters {steps} --lr 1e-2 --no-save-optim"
        return ["train", *files, "--save", tmp_path / role, *flags.split()]

    extract = ["extract", model, text, "--output", data, "--prompt-template", TEMPLATE]
    extract += ["--nla-extract-layer=0", "--positions-per-document=2", "--held-out=0.2"]
    label = ["label", data, "--output", labelled, "--instruction={text}", "--temperature=0"]
    label += ["--labeller", save_labeller(tmp_path / "labeller", draw)]
    rl = ["rl", "--nla-verbalizer", tmp_path / "av", "--nla-reconstructor", tmp_path / "ar"]
    rl += ["--nla-data", labelled / "rl.parquet", "--save", run, "--nla-max-new-tokens=32"]
    rl += ["--global-batch-size=4", "--train-iters=2", "--nla-eval-rows=16"]
    explained, held_out = tmp_path / "explained.jsonl", labelled / "ar_sft_held_out.parquet"
    explain = ["explain", run / "verbalizer", held_out, "--output", explained]
    explain += ["--temperature=0", "--max-new-tokens=32"]
    # A process can train only once.
    run_all(tmp_path, 1, {"extract": extract, "label": label, "av": train("av", 60)})
    alone = run_all(tmp_path, 1, {"ar": train("ar", 120)})
    assert "Could not determine rank" not in alone.stderr
    score = ["score", run / "reconstructor"]
    scoring = {"said": [*score, explained], "labels": [*score, held_out]}
    last = run_all(tmp_path, 1, {"rl": rl, "explain": explain} | scoring)
    assert all("open at exit: False" in launch.stderr for launch in (alone, last))

    steps = read_json_lines(run / "metrics.jsonl")
    assert [step["malformed"] < 1 and step["grad_norm"] > 0 for step in steps] == [True, True]
    records = read_json_lines(explained)
    assert {record["explanation"] for record in records} <= set("abcd")
    (said,), (labels,) = (read_json_lines(tmp_path / f"{name}.stdout") for name in scoring)
    assert said["rows"] == labels["rows"] == len(records)
    assert labels["fve"] > 0.2
    assert labels["shuffled_fve"] < 0
