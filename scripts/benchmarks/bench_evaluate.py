"""How long `evaluate` takes on one GPU, at Qwen2.5-7B's shape with random weights.

The command runs whole, in a process of its own. Random weights never end an explanation, so each
is as long as the limit. The vocabulary has sentence ends and numbers, so that every edit is
tried and the subject has to continue every text.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch
from processes import COMMAND, LOADED, LOADING, Process, machine
from weightless import LAYER, QWEN_7B, TINY, save_models_without_weights, words

EACH = 5
"""Vectors of one document."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=500, help="of each vector's context")
    parser.add_argument("--new-tokens", type=int, default=128, help="of each explanation")
    parser.add_argument("--tiny", action="store_true", help="a small shape, to try this script")
    args, flags = parser.parse_known_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU")

    with tempfile.TemporaryDirectory() as name:
        shape = QWEN_7B | (TINY if args.tiny else {})
        save_models_without_weights(folder := Path(name), shape, prose=True)
        av, ar, data = folder / "av", folder / "ar", folder / "data"
        random.seed(0)
        texts = (words(args.tokens + EACH // 2) for _ in range(args.vectors // EACH))
        (text := folder / "text.txt").write_text("\n".join(texts))
        extract = [f"--nla-extract-layer={LAYER}", "--prompt-template=w2 {injection_char} w3"]
        extract += [f"--positions-per-document={EACH}", f"--min-context={args.tokens - EACH // 2}"]
        Process(COMMAND, "extract", av, text, f"--output={data}", "--held-out=0", *extract).wait()

        models = [f"--verbalizer={av}", f"--reconstructor={ar}", f"--base-model={av}"]
        # At temperature 0, random weights could repeat one explanation, which is read once.
        sampling = [f"--max-new-tokens={args.new_tokens}", "--temperature=1"]
        files = [data / "av_sft.parquet", f"--output={folder / 'report'}"]
        process = Process(COMMAND, "evaluate", *files, *models, *sampling, *flags)
        seconds = process.wait()
        figures = json.loads((folder / "report" / "report.json").read_text())["figures"]

    assert figures["kl_recovered"]["rows"] > 0.99 * args.vectors
    starts, ends = ([r["at"] for r in process.reports if r["mark"] == m] for m in (LOADING, LOADED))
    stages = [stop - start for start, stop in zip(ends, [*starts[1:], seconds], strict=True)]
    print(f"{machine()}: {args.vectors:,} vectors, with contexts of {args.tokens} tokens")
    for name, taken in zip(("verbalizer", "reconstructor", "subject, report"), stages, strict=True):
        print(f"{name:20}{taken:7.1f} s")
    print(f"{'loading aside':20}{sum(stages):7.1f} s\n{'the whole command':20}{seconds:7.1f} s")


if __name__ == "__main__":
    main()
