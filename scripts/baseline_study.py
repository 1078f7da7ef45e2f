"""A whole study on SmolLM2-135M-Instruct, with nothing tuned, which ends in two reports.

The subject writes its own corpus, and the labels are each text's last six tokens. After a kill,
repeat the command: finished steps are skipped, and the others go on from what they saved.
"""

import argparse
import json
import math
import shlex
import subprocess
import sys
from pathlib import Path

import torch
import transformers

TEXTS, TEXT_TOKENS, HELD_OUT_TEXTS = 20_480, 64, 410
TRAIN_STEPS, RL_STEPS, EVALUATED = 400, 62, 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where everything is written")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--shrink", type=int, default=1, help="divide the texts and batches by this"
    )
    parser.add_argument("--steps", type=float, default=1, help="take this share of the steps")
    args, flags = parser.parse_known_args()
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    args.folder.mkdir(parents=True, exist_ok=True)

    def run(name: str, *commands: str) -> None:
        """Run the commands side by side, unless they have run to their end before."""
        if (done := args.folder / f"{name}.done").exists():
            return
        processes = []
        for command in commands:
            print(f"nla-megatron {command}", flush=True)
            arguments = [sys.executable, "-m", "nla_megatron", *shlex.split(command), *flags]
            processes.append(subprocess.Popen(arguments, cwd=args.folder))
        if any([process.wait() for process in processes]):  # noqa: C419  (each must end)
            sys.exit(f"{name} failed")
        done.touch()

    texts, batch, quoted = TEXTS // args.shrink, 256 // args.shrink, shlex.quote(model)
    if not (corpus := args.folder / "text.jsonl").exists():
        write_corpus(model, corpus, texts)
    run(
        "extract",
        f"extract {quoted} text.jsonl --output data --nla-extract-layer 20 --label-tokens 6 "
        f"--held-out {min(HELD_OUT_TEXTS / texts, 0.2):.2f}",
    )
    run(
        "train",
        *(
            f"train --nla-hf-model {quoted} --nla-data data/{role}_sft.parquet --save {role} "
            f"--nla-lora-rank 32 --micro-batch-size {batch} --lr 1.5e-3 --lr-warmup-iters 1 "
            f"--lr-decay-style cosine --train-iters {math.ceil(TRAIN_STEPS * args.steps)}"
            for role in ("av", "ar")
        ),
    )
    run(
        "rl",
        "rl --nla-verbalizer av --nla-reconstructor ar --nla-data data/av_sft.parquet --save run "
        f"--nla-lora-rank 32 --nla-max-new-tokens 40 --micro-batch-size {4 * batch} "
        f"--global-batch-size {batch // 2} --nla-eval-rows {batch} "
        f"--train-iters {math.ceil(RL_STEPS * args.steps)}",
    )
    evaluate = f"evaluate data/av_sft_held_out.parquet@[:{EVALUATED}] --max-new-tokens 40"
    run("supervised", f"{evaluate} --verbalizer av --reconstructor ar --output supervised")
    run(
        "report",
        f"{evaluate} --verbalizer run/verbalizer --reconstructor run/reconstructor "
        "--output report --against supervised",
    )


def write_corpus(name: str, path: Path, count: int) -> None:
    """Each text starts from token 0 and a random capitalised word."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16").to(device)
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    words = torch.tensor([i for i, t in enumerate(tokens) if t.istitle() and _is_a_word(t)])
    starts = torch.zeros(count, 2, dtype=torch.long)
    starts[:, 1] = words[torch.randint(len(words), [count])]
    lines = []
    for batch in starts.to(device).split(4096 if device == "cuda" else 256):
        written = model.generate(
            batch,
            attention_mask=torch.ones_like(batch),
            do_sample=True,
            temperature=0.9,
            top_k=40,
            min_new_tokens=TEXT_TOKENS - 1,
            max_new_tokens=TEXT_TOKENS - 1,
        )
        texts = tokenizer.batch_decode(written, skip_special_tokens=True)
        lines += [json.dumps({"text": text}) + "\n" for text in texts]
    path.write_text("".join(lines))


def _is_a_word(token: str) -> bool:
    return token.isascii() and token.isalpha() and len(token) > 2


if __name__ == "__main__":
    main()
