"""Peak memory of the commands that stream, at some rows and at ten times as many.

    python -m scripts.benchmarks.bench_memory

The vectors are as wide as Qwen2.5-7B's. The models are tiny otherwise, so as to hide nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from tests.tiny import AR_TEMPLATE, save_tiny_model, tiny_sidecar

WIDTH = 3584
# A child's `ru_maxrss` starts at its parent's, so the process reads its own.
MEASURED = "from nla_megatron.cli import main; main(); print(open('/proc/self/status').read())"


def save_models(folder: Path) -> None:
    shape = {"hidden_size": WIDTH, "head_dim": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    save_sidecar(
        tiny_sidecar(kind="model", role="av", d_model=WIDTH, extract_layer=0),
        save_tiny_model(folder / "av", **shape),
    )
    save_tiny_model(folder / "ar", **shape)
    save_file({"weight": torch.eye(WIDTH)}, folder / "ar" / "value_head.safetensors")
    sidecar = Sidecar(kind="model", role="ar", d_model=WIDTH, ar_template=AR_TEMPLATE)
    save_sidecar(sidecar, folder / "ar")


def save_data(path: Path, rows: int) -> None:
    random, texts = np.random.default_rng(0), {"prompt": "<c><INJECT></c> is", "response": "a"}
    batches = (
        {"activation_vector": random.standard_normal((256, WIDTH), np.float32)}
        | {name: [text] * 256 for name, text in texts.items()}
        for _ in range(rows // 256)
    )
    write_activations(path, batches, tiny_sidecar(stage="av_sft", d_model=WIDTH, extract_layer=0))


def save_text(path: Path, rows: int) -> None:
    """`extract` takes ten rows of each document."""
    path.write_text("\n".join(f"{n} is a short document of text" for n in range(rows // 10)))


def peak_mib(command: str, folder: Path) -> float:
    """Each has a cache of its own, and so pays for indexing the file."""
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        done = subprocess.run(
            [sys.executable, "-c", MEASURED, *command.split()],
            cwd=folder,
            env=os.environ | {"NLA_CACHE_DIR": cache},
            stdout=subprocess.PIPE,
            check=True,
        )
    return int(done.stdout.rpartition(b"VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument(
        "--only", metavar="COMMAND", help="one of them; evaluate reads what extract wrote"
    )
    args = parser.parse_args()
    sizes = args.rows, 10 * args.rows
    commands = {
        "extract": "extract av {0}.txt --nla-extract-layer 0 --output {0}",
        "check": "check {}.parquet --tokenizer av",
        "train": "train --nla-hf-model av --nla-data {}.parquet --train-iters 20",
        "explain": "explain av {}.parquet --max-new-tokens 1 --output out.jsonl",
        "score": "score ar {}.parquet --output out.jsonl",
        "evaluate": "evaluate {0}/av_sft.parquet --reconstructor ar --output report-{0}",
    }
    if args.only:
        needed = {args.only, "extract" if args.only == "evaluate" else args.only}
        commands = {name: command for name, command in commands.items() if name in needed}
    with tempfile.TemporaryDirectory() as name:
        save_models(folder := Path(name))
        for size in sizes:
            save_data(folder / f"{size}.parquet", size)
            save_text(folder / f"{size}.txt", size)
        print(f"| MiB | {sizes[0]:,} rows | {sizes[1]:,} rows | Ratio |\n{'| --- ' * 4}|")
        for name, command in commands.items():
            few, many = (peak_mib(command.format(size), folder) for size in sizes)
            print(f"| `{name}` | {few:,.0f} | {many:,.0f} | {many / few:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
