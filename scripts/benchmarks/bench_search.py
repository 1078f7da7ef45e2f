"""How long `search` takes over a large scan, as a whole process. It needs no GPU.

The scan is made up. Its words are drawn as unevenly as a language's, and one group's explanations
speak of a test more often than the other's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from processes import stopwatch

from nla_megatron.auditing.scan_folder import FORMAT_VERSION, UnfinishedScan
from nla_megatron.auditing.survey import GPU_PART_ROWS

EACH, TEXT_WORDS = 50, 500
"""Explained tokens of one document, and its words."""

QUESTIONS = [
    ["--regex", "evaluation"],
    ["--regex", r"(?i)\b(being tested|evaluat\w+|honeypot)\b"],
    ["--contrast"],
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--words", type=int, default=60, help="of each explanation")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        size = save_scan(scan := Path(name, "scan"), args.rows // EACH, args.words)
        print(f"{os.cpu_count()} cores: {args.rows:,} explanations, {size / 1e9:.1f} GB of text")
        for question in QUESTIONS:
            command = [sys.executable, "-m", "nla_megatron", "search", scan, "--by=group"]
            before = os.times()
            with stopwatch() as seconds:
                subprocess.run([*command, *question], check=True, stdout=subprocess.DEVNULL)
            busy = sum(os.times()[2:4]) - sum(before[2:4])
            print(f"{seconds[0]:7.1f} s, {busy:6.1f} s of CPU  {' '.join(question)}", flush=True)


def save_scan(folder: Path, documents: int, length: int) -> int:
    """Return the size of its explanations, in bytes."""
    draw, size = np.random.default_rng(0), 0
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = ["".join(draw.choice(letters, draw.integers(2, 10))) for _ in range(20_000)]
    vocabulary = pa.array(["evaluation", *words])

    def texts(count: int, length: int, planted: np.ndarray | None = None) -> pa.Array:
        chosen = (len(words) ** draw.random((count, length))).astype(int)
        if planted is not None:
            chosen[planted, length // 2] = 0
        lists = pa.ListArray.from_arrays(
            np.arange(count + 1) * length, vocabulary.take(chosen.ravel())
        )
        return pc.binary_join(lists, " ")

    unfinished, starts = UnfinishedScan(folder), range(0, documents, GPU_PART_ROWS // EACH)
    unfinished.expect({})
    unfinished.start(len(starts))
    for part, start in enumerate(starts):
        indices = np.arange(start, min(start + starts.step, documents))
        about = {"doc_index": indices, "doc_id": indices.astype(str), "group": indices % 2}
        rows = indices.repeat(EACH)
        said = texts(len(rows), length, draw.random(len(rows)) < 0.002 + 0.008 * (rows % 2))
        size += said.nbytes
        ends = np.tile(np.arange(EACH) * 50, len(indices))
        unfinished.save(
            part,
            pa.table(about | {"text": texts(len(indices), TEXT_WORDS)}),
            pa.table({"doc_index": rows, "text_end": ends, "explanation": said}),
        )
    summary = {"format_version": FORMAT_VERSION, "parts": len(starts), "omissions": {}}
    unfinished.finish(summary | {"settings": {"samples": 1, "keep": ["group"]}}, [])
    return size


if __name__ == "__main__":
    main()
