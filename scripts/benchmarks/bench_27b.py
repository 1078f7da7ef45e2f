"""`explain` and `rl` on one GPU, at Qwen3.6-27B's shape with random weights.

Each contender needs the whole card, so they run in turn. Hugging Face's `generate` gets the better
of the two largest batches that fit. vLLM never gives its memory back, so it runs last. `rl` trains
two adapters on one base, and takes the flags that are not listed here.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from bench_rl import GROUP, our_steps, peak_memory
from bench_serve import TOP_P, explain, hugging_face, rate
from vllm_rival import vllm
from weightless import QWEN_27B, TINY, config_of, drawing_weights, save_models_without_weights

from nla_megatron import Verbalizer
from nla_megatron.compat.devices import device, prepare_machine
from nla_megatron.kernels import delta_chunks
from nla_megatron.runtime.memory import release_memory

TINY_27B = TINY | {"head_dim": 16, "num_key_value_heads": 2, "linear_num_key_heads": 1}
TINY_27B |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
SMALL_RUN = {"waves": 1, "their_batches": [1, 2], "vectors": 2, "new_tokens": 3, "rank": 2}
VLLM_SPARE_GIB = 4
"""What vLLM's weights and cache leave for activations, graphs and CUDA itself."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--run", nargs="+", choices=CONTENDERS, default=["explain", "generate"])
    add("--new-tokens", type=int, default=128)
    add("--waves", type=int, default=2, help="of `explain` and vLLM, each a full batch")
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
    if args.run != ["vllm"]:
        prepare_machine()
    torch.manual_seed(0)
    shape = QWEN_27B | (TINY_27B if args.tiny else {})

    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}", end="")
    print(f", {'with' if delta_chunks.is_installed() else 'without'} flash-linear-attention")

    rates = {}
    for name in sorted(args.run, key=lambda name: name == "vllm"):
        # vLLM is told the size of its cache instead.
        with holding_back(None if name == "vllm" else args.gib):
            rates[name], said = CONTENDERS[name](shape, args, flags)
            print(f"{name:9}{rates[name]:8,.1f} {said}{peak_memory()}", flush=True)
    for rival in ("generate", "vllm"):
        if {"explain", rival} <= rates.keys():
            print(f"explain is {rates['explain'] / rates[rival]:.2f}x {rival}")


@contextlib.contextmanager
def holding_back(gib: float | None) -> Iterator[None]:
    """Take what the card has beyond `gib`."""
    spare = torch.cuda.mem_get_info()[1] - int(gib * 2**30) if gib else 0
    held = torch.empty(max(spare, 0), dtype=torch.uint8, device=device())
    if len(held):
        print(f"the next peak includes the {len(held) / 2**30:.1f} GiB that are held back")
    yield
    del held
    release_memory()
    peak_memory()  # resets it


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
    rates: dict[int, float] = {}
    for batch in sorted(args.their_batches, reverse=True):
        with contextlib.suppress(torch.OutOfMemoryError):
            run = partial(generate, args.new_tokens, rows=batch)
            run()  # in full, since cuDNN's attention plans anew for each length
            rates[batch] = rate(run, 1)
        release_memory()  # only now has the traceback let go of a failed pass
        if len(rates) == 2:
            break
    if not rates:
        raise SystemExit("none of --their-batches fits")
    each = ", ".join(f"{found:,.0f} for {batch}" for batch, found in rates.items())
    return max(rates.values()), f"tokens/s at best: {each} vectors at once"


def in_vllm(shape: dict[str, Any], args: argparse.Namespace, _: list[str]) -> tuple[float, str]:
    config = config_of(shape)
    with torch.device("meta"):
        weights = 2 * transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    card = args.gib * 2**30 if args.gib else torch.cuda.mem_get_info()[1]
    cache = int(card - weights - VLLM_SPARE_GIB * 2**30)
    # Each block gives a request a page, a little larger than a float32 state, even if it attends.
    state = config.linear_num_value_heads * config.linear_key_head_dim
    page = 1.025 * 4 * state * config.linear_value_head_dim
    batch = min(int(cache / (config.num_hidden_layers * page)) // 8 * 8, 256)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(as_published(config)))
        run = vllm(
            Path(folder),
            TOP_P,
            args.new_tokens,
            language_model_only=True,
            gdn_prefill_backend="triton",  # its default needs FlashInfer
            kv_cache_memory_bytes=cache,
            gpu_memory_utilization=0.25,  # it refuses to start unless this share is free
            max_num_seqs=batch,
            compilation_config={"cudagraph_capture_sizes": [batch // 2, batch]},
        )
        run(batch)  # compiles the kernels
        found = rate(partial(run, args.waves * batch), 1)
    return found, f"tokens/s for {args.waves * batch} prompts, {batch} at a time"


def as_published(config: Any) -> dict[str, Any]:
    """vLLM 0.22 takes this family only as a multimodal model, whose tower it can leave out."""
    text = config.to_dict() | {"mamba_ssm_dtype": "float32"}
    text["rope_parameters"] |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    whole = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    return whole | {"text_config": text, "vision_config": {"out_hidden_size": config.hidden_size}}


def rl(shape: dict[str, Any], args: argparse.Namespace, flags: list[str]) -> tuple[float, str]:
    # Random weights amplify rounding, so the engine and the trainer differ more than they would.
    usual = ["--nla-max-logprob-gap=100"]
    usual += [] if args.keep_activations else ["--recompute-granularity=full"]
    first, *timed = our_steps(shape, argparse.Namespace(**vars(args), one_base=True), usual + flags)
    rollouts, seconds = args.vectors * GROUP, statistics.median(sum(s.values()) for s in timed)
    parts = ", ".join(f"{part} {statistics.median(s[part] for s in timed):.1f} s" for part in first)
    return rollouts / seconds, f"rollouts/s, {rollouts} in a step: {parts}"


CONTENDERS = {"explain": ours, "generate": theirs, "vllm": in_vllm, "rl": rl}

if __name__ == "__main__":
    main()
