"""`extract` beside a Hugging Face loop, on one GPU, at Qwen2.5-7B's shape with random weights.

Each is a whole process, timed from outside. Both read the same text with the same tokenizer, run
blocks 0 to 20, and write the vectors at ten positions of each document to Parquet.
"""

import argparse
import random
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import torch
from processes import COMMAND, LOADED, Process, machine
from weightless import LAYER, QWEN_7B, TINY, save_models_without_weights, words

PEER = Path(__file__).with_name("hugging_face_extract.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=3_000_000, help="of the text")
    parser.add_argument("--tiny", action="store_true", help="a small shape, to try this script")
    args, flags = parser.parse_known_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU")

    with tempfile.TemporaryDirectory() as name:
        save_models_without_weights(folder := Path(name), QWEN_7B | (TINY if args.tiny else {}))
        documents, tokens = save_text(text := folder / "text.txt", args.tokens)
        print(f"{tokens:,} tokens in {documents:,} documents. Memory is the peak in GiB, ", end="")
        print("in the first and last third of the pass.")
        print(f"{'':14}{'seconds':>9}{'start-up':>10}{'the pass':>10}{'host':>14}{'GPU':>14}")
        options = [f"--nla-extract-layer={LAYER}", "--prompt-template=w2 {injection_char} w3"]
        model, ours, theirs = folder / "av", folder / "ours", folder / "theirs.parquet"
        seconds = [
            run("extract", COMMAND, "extract", model, text, f"--output={ours}", *options, *flags),
            run("Hugging Face", PEER, model, folder / "tokenizer", text, theirs, LAYER),
        ]
        rows = sum(pq.read_metadata(file).num_rows for file in ours.glob("av_*.parquet"))
        assert rows == pq.read_metadata(theirs).num_rows
    print(f"{machine()}: extract is {seconds[1] / seconds[0]:.2f} times as fast, for {rows:,} rows")


def save_text(path: Path, tokens: int) -> tuple[int, int]:
    """Write documents whose lengths spread as the web's do. Return their count and their tokens."""
    random.seed(0)
    lengths = [0]
    while sum(lengths) < tokens:
        lengths.append(min(max(round(random.lognormvariate(6, 0.9)), 32), 2048))
    path.write_text("\n".join(map(words, lengths[1:])))
    return len(lengths) - 1, sum(lengths)


def run(name: str, script: Path, *arguments: object) -> float:
    """The pass is all that follows the loading of the weights, to the end of the process."""
    process = Process(script, *arguments)
    seconds, start = process.wait(), process.marked(LOADED)["at"]
    samples = [report for report in process.reports if report["mark"] is None]
    third = len(samples) // 3 or 1
    peaks = [
        max(sample[kind] for sample in some)
        for kind in ("host", "gpu")
        for some in (samples[:third], samples[-third:])
    ]
    memory = "".join(f"{peak:7.2f}" for peak in peaks)
    print(f"{name:14}{seconds:9.1f}{start:10.1f}{seconds - start:10.1f}{memory}", flush=True)
    return seconds


if __name__ == "__main__":
    main()
