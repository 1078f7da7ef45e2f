"""`Verbalizer.explain` on one GPU, at Qwen2.5-7B's shape with random weights.

Each run starts with an empty prefix cache, and is timed from the call to its return. Beside it
stand a step's matrix products alone, which no engine can beat, and Hugging Face's `generate`.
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
from torch import Tensor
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
from nla_megatron.generation.requests import Decoding, Request

TOP_P, NEW_TOKENS, FEW = 0.95, 128, 256

type Run = Callable[[], int]
"""Returns how many tokens it drew."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=int, nargs="+", default=[FEW, 2048])
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--transformer-impl", choices=["transformer_engine", "local"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    torch.manual_seed(0)
    verbalizer = weightless_verbalizer(args.transformer_impl)
    engine = verbalizer._loaded.engine
    vectors = torch.randn(max(FEW, *args.vectors), QWEN_7B["hidden_size"])
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, ", end="")
    print(f"transformers {transformers.__version__}, {engine._model.config.transformer_impl} spec")

    explain(verbalizer, vectors[:FEW])  # compiles the kernels
    for count in args.vectors:
        ours = rate(partial(explain, verbalizer, vectors[:count]), args.repeats)
        rows = min(count, engine.context.max_requests)
        limit = rate(matrix_products(engine._model, rows), args.repeats)
        print(f"{count:5,} vectors: {ours:,.0f} tokens/s, {ours / limit:.1%} of the ", end="")
        print(f"{limit:,.0f} of the matrix products at {rows:,} rows", flush=True)

    ours = rate(partial(explain, verbalizer, vectors[:FEW]), args.repeats)
    print(f"{f'{FEW} requests':32}{'tokens/s':>9}  injected, at {ours:,.0f}, is")
    for name, run in rivals(verbalizer, vectors[:FEW]).items():
        run(2)
        theirs = rate(partial(run, NEW_TOKENS), 1)
        print(f"{name:32}{theirs:9,.0f}  {ours / theirs:.2f}x", flush=True)


def weightless_verbalizer(transformer_impl: str | None) -> Verbalizer:
    with tempfile.TemporaryDirectory() as folder, drawing_weights():
        save_models_without_weights(Path(folder), QWEN_7B)
        return Verbalizer(f"{folder}/av", transformer_impl=transformer_impl)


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
def matrix_products(model: Any, rows: int, steps: int = 32) -> Run:
    """Every linear layer of a decoding step, on the model's own weights, in a CUDA graph."""
    weights = [w for name, w in model.named_parameters() if w.ndim == 2 and "embed" not in name]
    inputs = {w.shape[1]: w.new_empty(rows, w.shape[1]).normal_() for w in weights}

    def step() -> None:
        for weight in weights:
            F.linear(inputs[weight.shape[1]], weight)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()

    def run() -> int:
        for _ in range(steps):
            graph.replay()
        return steps * len(inputs[model.config.hidden_size])

    return run


def rivals(verbalizer: Verbalizer, vectors: Tensor) -> dict[str, Callable[[int], int]]:
    from megatron.core.inference.sampling import TorchSampling

    generator, [request] = verbalizer._loaded, verbalizer._to_explain(vectors[:1])
    controller, prompt = generator.engine.controller, request.ids

    def differing_at(position: int, rows: Any, new_tokens: int) -> int:
        requests = [
            Request([*prompt[:position], 10 + number, *prompt[position + 1 :]], row)
            for number, row in enumerate(rows)
        ]
        with without_progress():
            answers = generator.generate(requests, Decoding(top_p=TOP_P, max_new_tokens=new_tokens))
        return sum(len(answer.ids) for answer in answers)

    def with_stock_sampler(new_tokens: int) -> int:
        stock = TorchSampling(controller.sampling_rng, QWEN_7B["vocab_size"])
        with mock.patch.object(controller, "_sampling", stock):
            return explain(verbalizer, vectors, new_tokens)

    # Plain prompts that differ where the vectors do leave the engine just as much to compute.
    # Prompts that differ at the start share nothing, as under Megatron's whole-prompt salt.
    return {
        "plain prompts": partial(differing_at, MARKER_AT, [None] * len(vectors)),
        "with Megatron's torch sampler": with_stock_sampler,
        "without the shared prefix": partial(differing_at, 0, vectors[:, None].numpy()),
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
