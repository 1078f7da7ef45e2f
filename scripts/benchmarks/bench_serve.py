"""`Verbalizer.explain` on one GPU, at Qwen2.5-7B's shape with random weights.

Each run starts with an empty prefix cache, and is timed from the call to its return. Beside it
stand a step's matrix products alone, which no engine can beat, and with --rivals Megatron's engine
and Hugging Face's `generate`. With --vllm, the same requests go to vLLM in our place.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from processes import machine
from torch import Tensor
from vllm_rival import vllm
from weightless import (
    MARKER_AT,
    PROMPT_TOKENS,
    QWEN_7B,
    SCALE,
    config_of,
    drawing_weights,
    randomize,
    save_models_without_weights,
)

from nla_megatron import Verbalizer
from nla_megatron.console import without_progress

TOP_P, NEW_TOKENS, FEW, ROWS = 0.95, 128, 256, 1024

type Run = Callable[[], int]
"""Returns how many tokens it drew."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=int, nargs="+", default=[FEW, 2048])
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--transformer-impl", choices=["transformer_engine", "local"])
    parser.add_argument("--fp8", action="store_true", help="quantize the weights")
    parser.add_argument("--vllm", action="store_true", help="run it, and not us")
    parser.add_argument("--rivals", action="store_true", help=f"time them too, on {FEW} vectors")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    print(f"{machine()}, {'vLLM' if args.vllm else 'ours'} in {'FP8' if args.fp8 else 'bf16'}")
    with tempfile.TemporaryDirectory() as folder:
        save_models_without_weights(Path(folder), QWEN_7B)
        (time_vllm if args.vllm else time_ours)(Path(folder, "av"), args)


def time_ours(model: Path, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    with drawing_weights():
        verbalizer = Verbalizer(model, fp8=args.fp8, transformer_impl=args.transformer_impl)
    vectors = torch.randn(max(FEW, *args.vectors), QWEN_7B["hidden_size"])
    for count in args.vectors:
        explain(verbalizer, vectors[:count], 2)  # compiles the kernels
        ours = rate(partial(explain, verbalizer, vectors[:count]), args.repeats)
        print(f"{count:5,} vectors: {ours:,.0f} tokens/s", flush=True)
        if not args.fp8:
            step = matrix_products(verbalizer._loaded.model, rows := min(count, ROWS))
            # A GPU lowers its clock under a long load.
            steady = rate(partial(step, NEW_TOKENS // 2), 1)
            best = max(time.sleep(0.02) or rate(partial(step, 1), 1) for _ in range(20))
            print(
                f"      the products at {rows:,} rows: {steady:,.0f}, or {best:,.0f} after a rest"
            )

    if args.rivals:
        ours = rate(partial(explain, verbalizer, vectors[:FEW]), args.repeats)
        print(f"{f'{FEW} requests':32}{'tokens/s':>9}  injected, at {ours:,.0f}, is")
        for name, run in rivals(verbalizer, vectors[:FEW]).items():
            run(NEW_TOKENS)  # in full, since cuDNN's attention plans anew for each length
            theirs = rate(partial(run, NEW_TOKENS), 1)
            print(f"{name:32}{theirs:9,.0f}  {ours / theirs:.2f}x", flush=True)


def time_vllm(model: Path, args: argparse.Namespace) -> None:
    room = {"max_num_seqs": ROWS, "kv_cache_memory_bytes": 12 * 2**30}
    room["gpu_memory_utilization"] = 0.25  # it refuses to start unless this share is free
    run = vllm(model, TOP_P, NEW_TOKENS, quantization="fp8" if args.fp8 else None, **room)
    rate(partial(run, FEW), 1)
    for count in args.vectors:
        print(f"{count:5,} vectors: {rate(partial(run, count), args.repeats):,.0f} tokens/s")


def rate(run: Run, repeats: int) -> float:
    rates = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start, tokens = time.perf_counter(), run()
        torch.cuda.synchronize()
        rates.append(tokens / (time.perf_counter() - start))
    return statistics.median(rates)


def explain(verbalizer: Verbalizer, vectors: Tensor, new_tokens: int = NEW_TOKENS) -> int:
    with without_progress():
        texts = verbalizer.explain(vectors, top_p=TOP_P, max_new_tokens=new_tokens)
    return sum(text.count(" ") + 1 for text in texts)  # each token is a word


@torch.no_grad()
def matrix_products(model: Any, rows: int) -> Callable[[int], int]:
    """Every linear layer of a decoding step, on the model's own weights, in a CUDA graph."""
    weights = [w for name, w in model.named_parameters() if w.ndim == 2 and "embed" not in name]
    inputs = {w.shape[1]: w.new_empty(rows, w.shape[1]).normal_() for w in weights}

    def step() -> None:
        for weight in weights:
            F.linear(inputs[weight.shape[1]], weight)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()

    def run(steps: int) -> int:
        for _ in range(steps):
            graph.replay()
        return steps * len(inputs[model.config.hidden_size])

    return run


def rivals(verbalizer: Verbalizer, vectors: Tensor) -> dict[str, Callable[[int], int]]:
    from megatron.core.inference.sampling import TorchSampling

    controller = verbalizer._loaded.engine.controller

    def in_engine(new_tokens: int) -> int:
        with mock.patch.object(verbalizer._loaded, "_decoder", None):
            return explain(verbalizer, vectors, new_tokens)

    def with_stock_sampler(new_tokens: int) -> int:
        stock = TorchSampling(controller.sampling_rng, QWEN_7B["vocab_size"])
        with mock.patch.object(controller, "_sampling", stock):
            return in_engine(new_tokens)

    return {
        "Megatron's engine, as in serve": in_engine,
        "  with Megatron's torch sampler": with_stock_sampler,
        "Hugging Face generate": hugging_face(vectors.cuda()),
    }


def hugging_face(vectors: Tensor, shape: dict[str, Any] = QWEN_7B) -> Callable[..., int]:
    config = config_of(shape)
    with vectors.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(config.vocab_size, [1, PROMPT_TOKENS]).repeat(len(vectors), 1)
    model = randomize(model).eval()

    @torch.inference_mode()
    def run(new_tokens: int, rows: int | None = None) -> int:
        embeddings = model.get_input_embeddings()(ids[:rows])
        embeddings[:, MARKER_AT] = SCALE * F.normalize(vectors[:rows])
        return model.generate(
            inputs_embeds=embeddings,
            attention_mask=torch.ones_like(ids[:rows]),
            do_sample=True,
            top_k=0,
            top_p=TOP_P,
            max_new_tokens=new_tokens,
        ).numel()

    return run


if __name__ == "__main__":
    main()
