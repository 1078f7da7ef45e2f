"""`scan` beside `Verbalizer.explain` alone, on one GPU, at Qwen2.5-7B's shape with random weights.

Each is a process of its own, and both make as many explanations. Random weights never end an
explanation, so each is as long as the limit. With --memory, `scan` runs instead on a tiny model,
on any machine, over a corpus and over one ten times as large.
"""

import argparse
import json
import random
import resource
import sys
import tempfile
from pathlib import Path

import torch
from processes import COMMAND, LOADED, LOADING, Process, machine, mark
from weightless import LAYER, QWEN_7B, TINY, drawing_weights, save_models_without_weights, words

from nla_megatron import Verbalizer

SMALLEST = {"hidden_size": 16, "intermediate_size": 16, "num_key_value_heads": 1}
SMALLEST |= {"num_attention_heads": 1, "vocab_size": 10_000, "num_hidden_layers": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transcripts", type=int, help="(500, or with --memory 10,000)")
    parser.add_argument("--tokens", type=int, default=500, help="of each transcript")
    parser.add_argument("--explained", type=int, default=50, help="tokens of each transcript")
    parser.add_argument("--new-tokens", type=int, default=128, help="of each explanation")
    parser.add_argument("--memory", action="store_true", help="measure the host's memory")
    parser.add_argument("--tiny", action="store_true", help="a small shape, to try this script")
    args, flags = parser.parse_known_args()
    if not (args.tiny or args.memory or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU")

    with tempfile.TemporaryDirectory() as name:
        shape = QWEN_7B | (SMALLEST if args.memory else TINY if args.tiny else {})
        save_models_without_weights(folder := Path(name), shape)
        layer = min(LAYER, shape["num_hidden_layers"] - 1)
        flags += [f"--nla-extract-layer={layer}", f"--base-model={folder / 'av'}"]
        flags += [f"--at=random:{args.explained}", f"--max-new-tokens={args.new_tokens}"]
        (compare_memory if args.memory else compare_rates)(folder, args, flags)


def scan(folder: Path, transcripts: int, args: argparse.Namespace, flags: list[str]) -> Process:
    random.seed(0)
    with (corpus := folder / "corpus.jsonl").open("w") as file:
        for number in range(transcripts):
            print(json.dumps({"text": words(args.tokens), "group": number % 2}), file=file)
    output = f"--output={folder / f'scan-{transcripts}'}"
    return Process(COMMAND, "scan", folder / "av", corpus, output, "--keep=group", *flags)


def compare_rates(folder: Path, args: argparse.Namespace, flags: list[str]) -> None:
    """A rate counts from the moment when the verbalizer's weights are in place."""
    rows = (transcripts := args.transcripts or 500) * args.explained
    ours = scan(folder, transcripts, args, flags)
    seconds = ours.wait()
    assert json.loads((folder / f"scan-{transcripts}/scan.json").read_text())["rows"] == rows
    loaded = max(report["at"] for report in ours.reports if report["mark"] == LOADED)
    alone = Process(Path(__file__), "explain", folder / "av", rows, args.new_tokens)
    alone.wait()
    rates = (
        rows / (seconds - loaded),
        rows / (alone.marked("done")["at"] - alone.marked(LOADED)["at"]),
    )
    print(f"{machine()}: {rows:,} explanations, of {transcripts:,} transcripts")
    print(f"{'scan':20}{rates[0]:9.1f} a second, after {ours.marked(LOADING)['at']:.1f} s to start")
    print(
        f"{'Verbalizer.explain':20}{rates[1]:9.1f} a second\n{'ratio':20}{rates[0] / rates[1]:9.2f}"
    )


def compare_memory(folder: Path, args: argparse.Namespace, flags: list[str]) -> None:
    peaks = []
    for transcripts in (fewer := args.transcripts or 10_000, 10 * fewer):
        seconds = scan(folder, transcripts, args, flags).wait()
        # The most of any child so far, in KiB, so the smaller corpus goes first.
        peaks.append(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
        print(f"{transcripts:9,} transcripts{seconds:8.0f} s{peaks[-1]:7.2f} GiB", flush=True)
    print(f"{machine()}: ten times the transcripts take {peaks[1] / peaks[0]:.2f} times the memory")


def explain_alone(model: str, rows: str, new_tokens: str) -> None:
    vectors = torch.randn(
        int(rows), json.loads(Path(model, "config.json").read_text())["hidden_size"]
    )
    with drawing_weights(), Verbalizer(model) as verbalizer:
        mark(LOADED)
        verbalizer.explain(vectors, max_new_tokens=int(new_tokens), seed=0)
        mark("done")


if __name__ == "__main__":
    explain_alone(*sys.argv[2:]) if sys.argv[1:2] == ["explain"] else main()
