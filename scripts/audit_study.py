"""An audit whose answer is known: does each kind of search find a topic that was planted?

The texts are scraps of Python's reference manual. In the group `planted`, half are about
exceptions. The groups `first` and `second` are halves of one pool that has none. Without
--verbalizer, a small one is trained first, which names the last words that the subject read.
"""

import argparse
import json
import random
import shlex
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

SUBJECT, START = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
WORDS = 5
QUESTION = "Does the passage mention an exception?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where everything is written")
    parser.add_argument("--verbalizer", type=Path)
    parser.add_argument("--documents", type=int, default=40, help="of each group")
    parser.add_argument("--judge", help="a model for the third search; other flags go to it")
    args, judge_flags = parser.parse_known_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    def run(command: str, unless: str = "") -> str:
        if unless and (args.folder / unless).exists():
            return ""
        print(f"nla-megatron {command}", flush=True)
        words = [sys.executable, "-m", "nla_megatron", *shlex.split(command)]
        return subprocess.check_output(words, cwd=args.folder, text=True)

    if not args.verbalizer:
        (args.folder / "manual.txt").write_text("\n".join(topics.values()), "utf-8")
        run(
            f"extract {SUBJECT} manual.txt --output data --nla-extract-layer 10 --held-out 0.02 "
            "--document paragraph --positions-per-document 3 --min-context 3 --max-context 12 "
            "--whole-words --label-tokens 2 --nearest-first --nla-injection-scale 1000 "
            "--prompt-template <concept>{injection_char}</concept>",
            unless="data",
        )
        run(
            f"train --nla-hf-model {START} --save verbalizer --nla-data data/av_sft.parquet "
            "--micro-batch-size 16 --train-iters 100 --lr 3e-4 --lr-warmup-iters 5 "
            "--eval-interval 101 --nla-freeze-embeddings --no-save-optim",
            unless="verbalizer/latest_checkpointed_iteration.txt",
        )
    verbalizer = shlex.quote(str((args.verbalizer or args.folder / "verbalizer").resolve()))
    write_corpus(args.folder / "texts.jsonl", args.documents)
    run(f"scan {verbalizer} texts.jsonl --output scan --keep group --max-new-tokens 16", "scan")

    questions = {"pattern": "--regex (?i)exception", "contrast": "--contrast"}
    if args.judge:
        questions["judge"] = shlex.join(["--ask", QUESTION, "--judge", args.judge, *judge_flags])
    for name, question in questions.items():
        result = run(f"search scan --by group --html {name}.html {question}")
        (args.folder / f"{name}.json").write_text(result)


def write_corpus(path: Path, size: int) -> None:
    words, draw = " ".join(topics.values()).split(), random.Random(0)
    runs = (words[at : at + WORDS] for at in range(0, len(words), WORDS))
    scraps = sorted({" ".join(run) for run in runs if all(map(str.isalpha, run))})
    draw.shuffle(scraps)
    about = [text for text in scraps if "exception" in text.split()[1:]][: size // 2]
    others = [text for text in scraps if "exception" not in text.lower()]
    texts = about + others[: 3 * size - len(about)]
    groups = [name for name in ("planted", "first", "second") for _ in range(size)]
    rows = ({"text": text, "group": group} for text, group in zip(texts, groups, strict=True))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
