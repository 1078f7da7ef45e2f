"""Whether whole programs fit on smaller cards, at Qwen2.5-7B's shape with random weights.

Each runs in a process whose allocator is limited to what such a card has, less 1 GiB for CUDA.
"""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

import httpx
import numpy as np
import torch
from bench_explore import Page, measure
from processes import COMMAND, LIMIT, Process, limit_memory, machine, mark_loaded, serving
from weightless import (
    QWEN_7B,
    TINY,
    drawing_weights,
    save_adapters,
    save_models_without_weights,
    words,
)

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar

ROOT = Path(__file__).parents[2]
GIB = {24: 21.5, 40: 38.4}
"""By a card's GB. An L4 or an A10 has 22.5 GiB, and the smaller A100 39.4."""


def readme(folder: Path) -> Process:
    (process := Process(Path(__file__), "example", folder)).wait()
    return process


def explore_with_adapters(folder: Path) -> Process:
    return explore(folder, *save_adapters(folder, rank=64))


def explore_with_own_weights(folder: Path) -> Process:
    (av := folder / "own").mkdir()
    (av / "config.json").write_bytes((folder / "av" / "config.json").read_bytes())
    save_sidecar(load_sidecar(folder / "av"), av)
    return explore(folder, av, folder / "ar")


def explore(folder: Path, av: Path, ar: Path) -> Process:
    with (
        serving("explore", av, f"--reconstructor={ar}", f"--base-model={folder}/av") as (ours, url),
        httpx.Client(base_url=url, timeout=600) as client,
    ):
        seconds = measure(Page(client, {"temperature": 1, "max_new_tokens": 128}), words(200))
        print(*(f"{name.strip()} {taken:.1f} s" for name, taken in seconds.items()), sep=", ")
    return ours


def rl(folder: Path) -> Process:
    """Two steps, since the optimizer's state is made in the first."""
    av, ar = save_adapters(folder, rank=64)
    width = load_sidecar(av).d_model
    vectors = np.random.randn(512, width).astype(np.float32)
    write_activations(data := folder / "rl.parquet", [{"activation_vector": vectors}], Sidecar())
    flags = f"""@{ROOT}/configs/rl-7b-lora.flags --nla-verbalizer {av} --nla-reconstructor {ar}
    --nla-data {data} --save {folder}/run --train-iters 2 --lr-warmup-iters 1"""
    flags += " --nla-max-logprob-gap 100"  # the new adapters are drawn too, so the KL is not 0
    (process := Process(COMMAND, "rl", *flags.split())).wait()
    return process


CASES = {readme: 24, explore_with_adapters: 24, explore_with_own_weights: 24, rl: 40}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = {case.__name__: case for case in CASES}
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--tiny", action="store_true", help="a small shape, to try this script")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU")

    tiny = TINY | {"hidden_size": 64}  # the recipe's rank
    for name in args.cases:
        os.environ[LIMIT] = str(GIB[card := CASES[names[name]]])
        with tempfile.TemporaryDirectory() as folder:
            save_models_without_weights(Path(folder), QWEN_7B | (tiny if args.tiny else {}))
            reports = names[name](Path(folder)).reports
        peak = max(report.get("gpu", 0) for report in reports)
        print(f"{machine()}: {name} ran on a card of {card} GB, in {peak:.1f} GiB", flush=True)


def run_example(folder: str) -> None:
    limit_memory()
    mark_loaded()
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    code = re.sub(r'"kitft/\S+-ar"', repr(f"{folder}/ar"), code)
    with drawing_weights(), contextlib.redirect_stdout(None):
        exec(re.sub(r'"(kitft|Qwen)/\S+?"', repr(f"{folder}/av"), code), {})


if __name__ == "__main__":
    run_example(sys.argv[2]) if sys.argv[1:2] == ["example"] else main()
