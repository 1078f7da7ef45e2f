"""Run `make` with several recipes side by side, and print their reports as one table.

    recipe_study.py FOLDER usual= 'cuts=--shortest-cut 2' -- MODEL --minutes 8

What follows `--` goes to each of them. Without any recipe, it prints what FOLDER holds.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd

FIGURES = "fve kl_recovered quote_fve token_fve unsupported copied length malformed".split()


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("recipes", nargs="*", metavar="NAME=FLAGS")
    args, shared = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    args.folder.mkdir(parents=True, exist_ok=True)
    threads = max(len(os.sched_getaffinity(0)) // max(len(args.recipes), 1), 1)
    environment, processes = {"OMP_NUM_THREADS": str(threads)} | dict(os.environ), {}
    for name, _, flags in (recipe.partition("=") for recipe in args.recipes):
        command = [sys.executable, "-m", "nla_megatron", "make", *shared, *shlex.split(flags)]
        with (args.folder / f"{name}.log").open("a") as log:
            processes[name] = subprocess.Popen(
                [*command, "--output", args.folder / name], stdout=log, stderr=log, env=environment
            )
    failed = [name for name, process in processes.items() if process.wait()]
    reports = sorted(args.folder.glob("*/report/**/report.json"))
    rows = [row_of(args.folder / file.relative_to(args.folder).parts[0], file) for file in reports]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3f}".format))
    if failed:
        sys.exit(f"{', '.join(failed)} failed. The logs are in {args.folder}.")


def row_of(run: Path, file: Path) -> dict[str, object]:
    report, record = (json.loads(path.read_text()) for path in (file, run / "make.json"))
    row = {"recipe": run.name, "layer": report["vectors"]["layer"]}
    row |= {name: report["figures"].get(name, {}).get("value") for name in FIGURES}
    row["fve of 4 tokens"] = report["fve_by_tokens"].get("4", {}).get("value")
    row |= {
        f"{role} steps": _records(run / role / "metrics.jsonl")[-1]["step"] for role in ("av", "ar")
    }
    if held_out := _records(run / "rl" / "held_out.jsonl"):
        row["rl steps"] = held_out[-1]["step"]
        row["frozen fve"] = f"{held_out[0]['frozen_fve']:.3f} to {held_out[-1]['frozen_fve']:.3f}"
    return row | {"minutes": record["spent"] / 60}


def _records(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []


if __name__ == "__main__":
    main()
