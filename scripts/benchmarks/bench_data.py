"""Measure the data loader on one core: its own memory, and shuffled samples a second.

    python scripts/benchmarks/bench_data.py --rows 50000 500000

Each size is written as a compressed Parquet file with large row groups, as other tools write them,
and read by two fresh processes: the first builds the cache, the second finds it. 500,000 rows need
15 GB of disk, which is freed at the end.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nla_megatron.data.activations import open_activations
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.prompts.markers import choose_marker
from nla_megatron.prompts.samples import Samples, check_samples
from nla_megatron.prompts.templates import DEFAULT_AV_TEMPLATE, av_prompt, wrap_explanation
from nla_megatron.prompts.tokenizing import load_tokenizer

ROW_GROUP = 50_000
RESPONSE_WORDS = 80


def write(path: Path, rows: int, width: int, tokenizer: str) -> None:
    template = DEFAULT_AV_TEMPLATE
    char, marker = choose_marker(load_tokenizer(tokenizer), template)
    sidecar = Sidecar(d_model=width, marker=marker, injection_char=char, av_template=template)
    save_sidecar(sidecar, path)

    rng = np.random.default_rng(0)
    words = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values()))

    def row_group(count: int) -> pa.Table:
        starts = rng.integers(len(words) - RESPONSE_WORDS, size=count)
        texts = (" ".join(words[start : start + RESPONSE_WORDS]) for start in starts)
        values = rng.random(count * width, np.float32)
        return pa.table(
            {
                "prompt": [[{"role": "user", "content": av_prompt(sidecar)}]] * count,
                "response": [wrap_explanation(text) for text in texts],
                "activation_vector": pa.FixedSizeListArray.from_arrays(values, width),
            }
        )

    with pq.ParquetWriter(path, row_group(1).schema, compression="snappy") as writer:
        for start in range(0, rows, ROW_GROUP):
            writer.write_table(row_group(min(ROW_GROUP, rows - start)), ROW_GROUP)


def read(path: Path, tokenizer_name: str, draws: int) -> dict[str, float]:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    tokenizer = load_tokenizer(tokenizer_name)
    before = memory_mib("VmRSS")

    start = time.process_time()
    samples = Samples(open_activations(path), tokenizer, load_sidecar(path))
    check_samples(samples)
    opening = time.process_time() - start

    order = np.random.default_rng().permutation(len(samples))[:draws].tolist()
    wall, cpu = time.perf_counter(), time.process_time()
    tokens = sum(len(samples[row].tokens) for row in order)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {
        "open and check, CPU s": opening,
        "loader's peak, MiB": memory_mib("VmHWM") - before,
        "process's peak, MiB": memory_mib("VmHWM"),
        "tokens a sample": tokens / len(order),
        "samples/s": len(order) / wall,
        "samples/CPU s": len(order) / cpu,
    }


def memory_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 500_000])
    parser.add_argument("--width", type=int, default=3584)
    parser.add_argument("--draws", type=int, default=50_000, help="shuffled samples to time")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", help="where the files go (default: the temporary folder)")
    args = parser.parse_args()

    results = []
    for rows in args.rows:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            os.environ |= {"NLA_CACHE_DIR": folder, "TOKENIZERS_PARALLELISM": "false"}
            path = Path(folder) / "av_sft.parquet"
            with fresh_process() as process:
                process.submit(write, path, rows, args.width, args.tokenizer).result()
            for visit in ("first", "later"):
                with fresh_process() as process:
                    result = process.submit(read, path, args.tokenizer, args.draws).result()
                if not results:
                    print(
                        f"| rows | open | {' | '.join(result)} |\n{'| --- ' * (len(result) + 2)}|"
                    )
                figures = " | ".join(f"{value:,.0f}" for value in result.values())
                print(f"| {rows:,} | {visit} | {figures} |", flush=True)
                results.append(result)


if __name__ == "__main__":
    main()
