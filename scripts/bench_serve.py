"""Generation throughput on one GPU, at Qwen2.5-7B's shape with random weights.

Every contender answers the same batch in one process, and they take turns.
Each run starts with an empty prefix cache, and is timed from the first request to the last token.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from pairing import CONTROL, INJECTED, PLAIN, ratio, turns

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.generation.generator import Generator
from nla_megatron.generation.requests import Decoding, Request
from nla_megatron.injection.plan import rescale
from nla_megatron.injection.sites import Marker
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.builder import Blueprint, build_model
from nla_megatron.runtime.layout import Layout

QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}
PROMPT_TOKENS, MARKER_AT, TOP_P, SCALE = 125, 112, 0.95, 150.0
MARKER = Marker(token_id=1, left_id=2, right_id=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--transformer-impl", choices=["transformer_engine", "local"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    torch.manual_seed(0)
    config = transformers.Qwen2Config(**QWEN_7B)
    prompt = torch.randint(1000, config.vocab_size, [PROMPT_TOKENS]).tolist()
    prompt[MARKER_AT - 1 : MARKER_AT + 2] = MARKER.left_id, MARKER.token_id, MARKER.right_id
    vectors = torch.randn(args.requests, 1, config.hidden_size)

    job = (config, prompt, vectors, args)
    runs = engine_runs(*job) | hugging_face_run(*job)
    for warm_up in runs.values():
        warm_up()
    seconds = race(runs, list(runs) * args.repeats)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, ", end="")
    print(f"transformers {transformers.__version__}, {args.requests} requests")
    print(f"{'':32}{'tokens/s':>10}{'seconds':>9}{'spread':>8}  injected is this times as fast")
    for name, times in seconds.items():
        median = statistics.median(times)
        rate, spread = args.requests * args.new_tokens / median, (max(times) - min(times)) / median
        speed_up = median / statistics.median(seconds[INJECTED])
        print(f"{name:32}{rate:10,.0f}{median:9.3f}{spread:8.1%}  {speed_up:.3f}", flush=True)

    seconds = race(runs | {CONTROL: runs[PLAIN]}, turns())
    for name in (INJECTED, CONTROL):
        print(f"{name}: {ratio(seconds[PLAIN], seconds[name])} of the plain throughput")


def race(runs: dict[str, Callable[[], None]], order: list[str]) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in order}
    for name in order:
        gc.collect()
        torch.cuda.synchronize()
        start = time.perf_counter()
        runs[name]()
        torch.cuda.synchronize()
        seconds[name].append(time.perf_counter() - start)
    return seconds


def engine_runs(
    config: Any, prompt: list[int], vectors: torch.Tensor, args: argparse.Namespace
) -> dict[str, Callable[[], None]]:
    layout = Layout(transformer_impl=args.transformer_impl)
    options = EngineOptions(max_requests=args.requests, cache_gb=8)
    architecture = Architecture.from_hugging_face(config.to_dict())
    sidecar = Sidecar(
        d_model=config.hidden_size, marker=MARKER, mode="replace", injection_scale=SCALE
    )
    flags = {"perform_initialization": False}
    model = randomize(build_model(Blueprint(architecture, layout, sidecar, flags=flags)))
    print(f"layers: {model.config.transformer_impl}")
    never_ends = SimpleNamespace(eod=-1, vocab_size=config.vocab_size)
    generator = Generator(model, never_ends, options)
    controller = generator.engine.controller

    from megatron.core.inference.sampling import TorchSampling

    ours, stock = controller._sampling, TorchSampling(controller.sampling_rng, config.vocab_size)

    def run(prompts: list[list[int]], injected: bool = True, sampler: Any = ours) -> None:
        controller._sampling = sampler
        rows = list(vectors.numpy()) if injected else [None] * len(prompts)
        decoding = Decoding(top_p=TOP_P, max_new_tokens=args.new_tokens)
        answers = generator.generate(list(map(Request, prompts, rows)), decoding)
        assert {len(answer.ids) for answer in answers} == {args.new_tokens}

    def differing_at(position: int) -> list[list[int]]:
        return [[*prompt[:position], 10 + i, *prompt[position + 1 :]] for i in range(len(vectors))]

    same = [prompt] * len(vectors)
    # Plain prompts that differ where the vectors do leave the engine just as much to compute.
    # Prompts that differ at the start share nothing, as under Megatron's whole-prompt salt.
    plain, unshared = differing_at(MARKER_AT), differing_at(0)
    return {
        INJECTED: lambda: run(same),
        PLAIN: lambda: run(plain, injected=False),
        "with Megatron's torch sampler": lambda: run(same, sampler=stock),
        "without the shared prefix": lambda: run(unshared),
    }


def hugging_face_run(
    config: Any, prompt: list[int], vectors: torch.Tensor, args: argparse.Namespace
) -> dict[str, Callable[[], None]]:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = randomize(model).eval()

    @torch.inference_mode()
    def run() -> None:
        ids = torch.tensor([prompt] * len(vectors), device="cuda")
        embeddings = model.get_input_embeddings()(ids)
        embeddings[:, MARKER_AT] = rescale(vectors[:, 0].cuda(), SCALE)
        answers = model.generate(
            inputs_embeds=embeddings,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            top_k=0,
            top_p=TOP_P,
            max_new_tokens=args.new_tokens,
        )
        assert answers.shape == (len(vectors), args.new_tokens)

    return {"Hugging Face generate": run}


@torch.no_grad()
def randomize(model: Any) -> Any:
    for name, parameter in model.named_parameters():
        parameter.normal_(mean=1 if "norm" in name else 0, std=0.02)
    return model


if __name__ == "__main__":
    main()
