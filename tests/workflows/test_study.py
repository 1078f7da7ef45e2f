"""The walk-through's chain of commands, on a tiny model."""

import random

from tests.tiny import TEMPLATE, save_tiny_model
from tests.workflows.commands import read_json_lines, run_all


def test_each_command_of_a_study_takes_what_the_one_before_wrote(tmp_path):
    model, data = save_tiny_model(tmp_path / "base"), tmp_path / "data"
    draw = random.Random(0)
    lines = ("".join(draw.choices("abcd", k=12)) for _ in range(256))
    (text := tmp_path / "text.txt").write_text("\n".join(lines))

    def train(role, steps):
        files = ["--nla-hf-model", model, "--nla-data", data / f"{role}_sft.parquet"]
        flags = f"--micro-batch-size 8 --train-iters {steps} --lr 1e-2 --no-save-optim"
        return ["train", *files, "--save", tmp_path / role, *flags.split()]

    extract = ["extract", model, text, "--output", data, "--prompt-template", TEMPLATE]
    extract += ["--nla-extract-layer=0", "--label-tokens=1", "--positions-per-document=2"]
    explained = tmp_path / "explained.jsonl"
    explain = ["explain", tmp_path / "av", data / "av_sft_held_out.parquet", "--output", explained]
    explain += ["--temperature=0", "--max-new-tokens=32"]
    # A process can train only once.
    run_all(tmp_path, 1, {"extract": extract, "av": train("av", 60)})
    alone = run_all(tmp_path, 1, {"ar": train("ar", 120)})
    assert "Could not determine rank" not in alone.stderr
    score = ["score", tmp_path / "ar"]
    scoring = {"said": [*score, explained], "labels": [*score, data / "ar_sft_held_out.parquet"]}
    last = run_all(tmp_path, 1, {"explain": explain} | scoring)
    assert all("open at exit: False" in launch.stderr for launch in (alone, last))

    records = read_json_lines(explained)
    assert {record["explanation"] for record in records} <= set("abcd")
    (said,), (labels,) = (read_json_lines(tmp_path / f"{name}.stdout") for name in scoring)
    assert said["rows"] == labels["rows"] == len(records)
    assert labels["fve"] > 0.2
    assert labels["shuffled_fve"] < 0
