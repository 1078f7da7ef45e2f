"""`explain` and `rl` on one GPU, at Qwen3.6-27B's shape with random weights.

Each contender needs the whole card, so they run in turn. Hugging Face's `generate` gets the largest
batch that fits. `rl` trains two adapters on one base, and takes the flags that are not listed here.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from bench_rl import GROUP, our_steps, peak_memory
from bench_serve import explain, hugging_face, rate
from weightless import QWEN_27B, TINY, drawing_weights, save_models_without_weights

from nla_megatron import Verbalizer
from nla_megatron.compat.devices import device, prepare_machine
from nla_megatron.kernels import delta_chunks
from nla_megatron.runtime.memory import release_memory

TINY_27B = TINY | {"head_dim": 16, "num_key_value_heads": 2, "linear_num_key_heads": 1}
TINY_27B |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
SMALL_RUN = {"waves": 1, "their_batches": [2], "vectors": 2, "new_tokens": 3, "rank": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--run", nargs="+", choices=["explain", "generate", "rl"], default=["explain", "generate"])
    add("--new-tokens", type=int, default=128)
    add("--waves", type=int, default=2, help="of `explain`, each a full batch")
    add("--their-batches", type=int, nargs="+", default=[*range(32, 193, 16)], help="to try")
    add("--gib", type=float, help="hold back the rest of a larger card. An H100 has 79.2")
    add("--vectors", type=int, default=24, help=f"in a step of `rl`, with {GROUP} rollouts each")
    add("--rank", type=int, default=64)
    add("--micro-batch-size", type=int, default=32)
    add("--keep-activations", action="store_true", help="of `rl`, which otherwise recomputes them")
    add("--steps", type=int, default=1, help="after one that warms up")
    add("--tiny", action="store_true", help="a small shape, to try this script")
    if parser.parse_known_args()[0].tiny:
        parser.set_defaults(**SMALL_RUN)
    elif not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    args, flags = parser.parse_known_args()
    if flags and "rl" not in args.run:
        parser.error(f"only `rl` takes {' '.join(flags)}")
    prepare_machine()
    torch.manual_seed(0)
    shape = QWEN_27B | (TINY_27B if args.tiny else {})

    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}", end="")
    print(f", {'with' if delta_chunks.is_installed() else 'without'} flash-linear-attention")
    spare = torch.cuda.mem_get_info()[1] - int(args.gib * 2**30) if args.gib else 0
    held_back = torch.empty(max(spare, 0), dtype=torch.uint8, device=device())
    if len(held_back):
        print(f"each peak includes the {len(held_back) / 2**30:.1f} GiB that are held back")

    rates = {}
    for name in args.run:
        rates[name], said = CONTENDERS[name](shape, args, flags)
        print(f"{name:9}{rates[name]:8,.1f} {said}{peak_memory()}", flush=True)
        release_memory()
    if {"explain", "generate"} <= rates.keys():
        print(f"explain is {rates['explain'] / rates['generate']:.2f}x")


def ours(shape: dict[str, Any], args: argparse.Namespace, _: list[str]) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as folder, drawing_weights():
        save_models_without_weights(Path(folder), shape)
        verbalizer = Verbalizer(f"{folder}/av")
    with verbalizer:
        batch = verbalizer._loaded.engine.context.max_requests
        vectors = torch.randn(args.waves * batch, shape["hidden_size"])
        explain(verbalizer, vectors[:batch], 3)  # compiles the kernels
        found = rate(partial(explain, verbalizer, vectors, args.new_tokens), 1)
    return found, f"tokens/s for {len(vectors)} vectors, {batch} at a time"


def theirs(shape: dict[str, Any], args: argparse.Namespace, _: list[str]) -> tuple[float, str]:
    vectors = torch.randn(max(args.their_batches), shape["hidden_size"], device=device())
    generate = hugging_face(vectors, shape)
    generate(2, rows=2)  # its kernels tune themselves, which they cannot on a full card
    for batch in sorted(args.their_batches, reverse=True):
        try:
            generate(2, rows=batch)
            found = rate(partial(generate, args.new_tokens, rows=batch), 1)
            return found, f"tokens/s for {batch} vectors at once"
        except torch.OutOfMemoryError:
            pass
        release_memory()  # only now has the traceback let go of the failed pass
    raise SystemExit("none of --their-batches fits")


def rl(shape: dict[str, Any], args: argparse.Namespace, flags: list[str]) -> tuple[float, str]:
    # Random weights amplify rounding, so the engine and the trainer differ more than they would.
    usual = ["--nla-max-logprob-gap=100"]
    usual += [] if args.keep_activations else ["--recompute-granularity=full"]
    first, *timed = our_steps(shape, argparse.Namespace(**vars(args), one_base=True), usual + flags)
    rollouts, seconds = args.vectors * GROUP, statistics.median(sum(s.values()) for s in timed)
    parts = ", ".join(f"{part} {statistics.median(s[part] for s in timed):.1f} s" for part in first)
    return rollouts / seconds, f"rollouts/s, {rollouts} in a step: {parts}"


CONTENDERS = {"explain": ours, "generate": theirs, "rl": rl}

if __name__ == "__main__":
    main()
