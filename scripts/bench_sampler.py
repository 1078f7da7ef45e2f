"""Time the sampler beside Megatron's two back ends, FlashInfer's routes and a plain read.

python scripts/bench_sampler.py rows rows.pt              # any machine: a real model's logits
python scripts/bench_sampler.py run rows.pt times.json    # a GPU, with FlashInfer installed
python scripts/bench_sampler.py report times.json --plot sampler.png
"""

import argparse
import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor

from nla_megatron.sampling import pipeline, sample, top_p_sampling_from_probs

Route = Callable[[Tensor], object]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENINGS = (
    "The old harbour town had",
    "Historians have long argued about",
    "She opened the letter and",
    "In a recent study, researchers",
    "The best way to cook",
    "When the council met on",
    "My grandfather used to say",
    "A computer program is a",
)
MODEL_ROWS = 256
BATCHES = (1, 16, 64, 256, 1024)


class Case(NamedTuple):
    name: str
    dtype: torch.dtype = torch.float32
    top_p: float = 0.95
    top_k: int = 0
    flat: bool = False
    probs: bool = False
    vocab_size: int = 129_280


CASES = (
    Case("fp32 logits"),
    Case("bf16 logits", torch.bfloat16),
    Case("probabilities", probs=True),
    Case("flat rows", flat=True),
    Case("p = 0.5", top_p=0.5),
    Case("p = 0.1", top_p=0.1),
    Case("top-k 50", top_k=50),
    Case("flat rows, p = 0.1", top_p=0.1, flat=True),
    *(Case(f"V = {size:,}", vocab_size=size) for size in (32_000, 152_064, 262_144)),
)


def model_rows() -> Tensor:
    """Return the rows of logits that the model makes as it writes on from the openings."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    steps = MODEL_ROWS // len(OPENINGS)
    written = model.generate(
        **tokenizer(list(OPENINGS), padding=True, return_tensors="pt"),
        do_sample=True,
        top_k=0,
        top_p=0.95,
        min_new_tokens=steps,
        max_new_tokens=steps,
        output_logits=True,
        return_dict_in_generate=True,
    )
    rows = torch.cat(written.logits)
    return rows[torch.randperm(len(rows))].half()


def case_rows(case: Case, real: Tensor) -> Tensor:
    """Return rows to take batches from. Real ones are cut, or widened with their median."""
    logits = torch.randn(max(BATCHES) + MODEL_ROWS, case.vocab_size, device="cuda")
    if not case.flat:
        real = real.cuda().float().repeat(len(logits) // len(real), 1)[:, : case.vocab_size]
        logits[:] = real.median(-1, keepdim=True).values
        logits[:, : real.shape[1]] = real
    return logits.softmax(-1) if case.probs else logits.to(case.dtype)


def graph_routes(case: Case, frozen: bool) -> dict[str, Route]:
    """Return the calls to capture.

    With `frozen`, each side gets its random state as plain numbers, so a graph holds just the
    kernels of an eager call. Without, both use torch's generator, which adds work to each replay.
    """
    import flashinfer.sampling as fi  # type: ignore[import-not-found]

    k, p, offsets = case.top_k, case.top_p, itertools.count(0, 4096)

    def ours(x: Tensor) -> Tensor:
        freeze = mock.patch.object(pipeline, "_randomness", lambda *_: (None, 1, next(offsets)))
        with freeze if frozen else contextlib.nullcontext():
            return top_p_sampling_from_probs(x, p) if case.probs else sample(x, top_k=k, top_p=p)

    def state() -> dict[str, int]:
        return {"seed": 1, "offset": next(offsets)} if frozen else {}

    def nucleus(probs: Tensor) -> Tensor:
        return fi.top_p_sampling_from_probs(probs, p, **state())

    theirs: dict[str, Route]
    if case.probs:
        theirs = {"top-p": nucleus}
    elif not k:
        theirs = {
            "own softmax": lambda x: nucleus(fi.softmax(x)),
            "torch softmax": lambda x: nucleus(x.softmax(-1, torch.float32)),
        }
    else:  # its "joint" order is left out, as that draws from another distribution
        theirs = {
            "top-k first": lambda x: fi.top_k_top_p_sampling_from_logits(x, k, p, **state()),
            "mask": lambda x: nucleus(fi.softmax(fi.top_k_mask_logits(x, k))),
        }
    routes = {f"flashinfer: {name}": route for name, route in theirs.items()}
    return {"ours": ours, "read": plain_read, **routes}


def eager_routes(case: Case, size: int) -> dict[str, Route]:
    """Return the samplers as an engine calls them, with parameters in tensors."""
    from megatron.core.inference.sampling import FlashInferSampling, TorchSampling

    generator = torch.Generator("cuda")
    k = torch.full((size,), case.top_k, dtype=torch.int32, device="cuda")
    p, heat = torch.full((size,), case.top_p, device="cuda"), torch.ones(size, device="cuda")
    if case.probs:
        import flashinfer.sampling as fi

        return {
            "ours": lambda x: top_p_sampling_from_probs(x, p, generator=generator),
            "flashinfer": lambda x: fi.top_p_sampling_from_probs(x, p, generator=generator),
        }
    backend = FlashInferSampling(case.vocab_size, generator)
    context = SimpleNamespace(gpu_view=SimpleNamespace(temperature=heat, top_k=k, top_p=p))
    flags = {"no_top_k": not case.top_k, "no_top_p": False}
    top_k = k if case.top_k else 0
    routes: dict[str, Route] = {
        "ours": lambda x: sample(x, temperature=heat, top_k=top_k, top_p=p, generator=generator),
        "flashinfer": lambda x: backend.sample_kernel(x, size, context, **flags),
    }
    if not case.top_k:  # it refuses both filters at once
        routes["torch"] = lambda x: TorchSampling.sample_from_logits(
            x, 1.0, 0, case.top_p, generator=generator
        )
    return routes


@triton.jit
def _read_kernel(values: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(values + offsets, mask=offsets < count, other=0)
    tl.store(out + tl.program_id(0), tl.max(block, 0))


def plain_read(rows: Tensor) -> Tensor:
    words = rows.view(torch.int32)
    out = words.new_empty(triton.cdiv(words.numel(), 4096))
    _read_kernel[(len(out),)](words, out, words.numel(), 4096)
    return out


def batches(rows: Tensor, size: int, count: int) -> Iterator[Tensor]:
    for index in range(count):
        start = index * 67 % MODEL_ROWS
        yield rows[start : start + size]


def graph_time(route: Route, rows: Tensor, size: int, repeats: int = 41) -> float:
    """Return the median µs of graphs that each hold one call, replayed on a cold L2 cache."""
    graphs, pool = [torch.cuda.CUDAGraph() for _ in range(repeats)], torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        route(rows[:size])
        torch.cuda.synchronize()
        for graph, batch in zip(graphs, batches(rows, size, repeats), strict=True):
            graph.capture_begin(pool)
            try:
                route(batch)
            finally:
                graph.capture_end()
    for graph in graphs:
        graph.replay()
    filler = torch.empty(2**25, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in graphs]
    torch.cuda._sleep(400_000 * repeats)  # lets the host get ahead, so that its pace is not timed
    for graph, (start, end) in zip(graphs, events, strict=True):
        plain_read(filler)
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(1000 * start.elapsed_time(end) for start, end in events)


def eager_time(route: Route, rows: Tensor, size: int) -> float:
    """Return the median µs from making a call to the GPU's having finished it."""
    times = []
    for batch in batches(rows, size, 41 if size < 256 else 9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        route(batch)
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def measure(case: Case, rows: Tensor, size: int) -> dict[str, Any]:
    result: dict[str, Any] = {"case": case.name, "batch": size}
    for kind, timer, timed in (
        ("gpu", graph_time, graph_routes(case, frozen=True)),
        ("captured", graph_time, graph_routes(case, frozen=False)),
        ("eager", eager_time, eager_routes(case, size)),
    ):
        result[kind] = {}
        for name, route in timed.items():
            try:
                result[kind][name] = round(timer(route, rows, size), 1)
            except Exception as error:
                if not name.startswith("flashinfer"):
                    raise
                print(f"{case.name}: {name} did not run: {error!r:.200}")
    if case in CASES[:4]:
        result["profile"] = profile(case, rows, size)
    if case == CASES[1]:
        result["shard"] = round(shard_time(case, rows, size), 1)
    return result


def profile(case: Case, rows: Tensor, size: int) -> dict[str, float]:
    """Return the GPU µs up to the end of each kernel, by leaving the later ones out."""
    kernels = pipeline.pipeline_for(rows.device, rows.dtype, case.vocab_size, case.probs)
    ours, times = graph_routes(case, frozen=True)["ours"], {}
    with contextlib.ExitStack() as stack:
        for name in "decide", "measure", "propose", "scan":
            times[name] = round(graph_time(ours, rows, size), 1)
            stack.enter_context(mock.patch.object(kernels, name, lambda *_: None))
    return dict(reversed(times.items()))


def shard_time(case: Case, rows: Tensor, size: int) -> float:
    """Return the GPU µs of the first of four ranks, with the exchanges left out."""
    group: Any = SimpleNamespace(rank=lambda: 0, size=lambda: 4)
    with mock.patch.object(torch.distributed, "all_reduce", lambda *_: None):
        shard = rows[:, : case.vocab_size // 4]
        return graph_time(lambda x: sample(x, top_p=case.top_p, group=group), shard, size, 5)


def run(real: Tensor) -> dict[str, Any]:
    import flashinfer

    cells = []
    for case in CASES:
        rows = case_rows(case, real)
        cells += [measure(case, rows, size) for size in BATCHES]
        torch.cuda.empty_cache()
    versions = (f"{module.__name__} {module.__version__}" for module in (torch, triton, flashinfer))
    return {"machine": ", ".join([torch.cuda.get_device_name(), *versions]), "cells": cells}


def fastest(times: dict[str, float], prefix: str) -> float | None:
    return min((value for name, value in times.items() if name.startswith(prefix)), default=None)


def print_tables(results: dict[str, Any]) -> None:
    print(results["machine"])
    for kind, peer in (
        ("gpu", "flashinfer"),
        ("gpu", "read"),
        ("captured", "flashinfer"),
        ("eager", "flashinfer"),
        ("eager", "torch"),
    ):
        print(f"\n{kind}: ours / {peer} in µs, and the second over the first\n")
        print("| Batch |", " | ".join(map(str, BATCHES)), "|\n" + "| --- " * 6 + "|")
        for case in CASES:
            line = [case.name]
            for cell in (cell for cell in results["cells"] if cell["case"] == case.name):
                mine, theirs = cell[kind]["ours"], fastest(cell[kind], peer)
                line.append(f"{mine:g} / {theirs:g} ({theirs / mine:.2f}×)" if theirs else "")
            print("|", " | ".join(line), "|")
    for kind, title in ("profile", "by the end of each kernel"), ("shard", "on one of four shards"):
        print(f"\nGPU µs {title}\n")
        for cell in (cell for cell in results["cells"] if kind in cell):
            print(f"{cell['case']}, batch {cell['batch']}: {cell[kind]}")


def plot(results: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, case in zip(panels, CASES, strict=False):
        cells = [cell for cell in results["cells"] if cell["case"] == case.name]
        for label, kind, prefix, style in (
            ("Megatron's torch sampler (eager)", "eager", "torch", "C3s-"),
            ("FlashInfer's fastest route", "gpu", "flashinfer", "C1^-"),
            ("nla-megatron", "gpu", "ours", "C0o-"),
            ("A plain read", "gpu", "read", "k:"),
        ):
            panel.loglog(
                BATCHES, [fastest(cell[kind], prefix) for cell in cells], style, label=label
            )
        panel.set(title=f"{case.name}, V = {case.vocab_size:,}, p = {case.top_p}", xlabel="Batch")
        panel.set_xticks(BATCHES, map(str, BATCHES))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("µs a call")
    panels[0].legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("rows").add_argument("rows", type=Path)
    timing, report = commands.add_parser("run"), commands.add_parser("report")
    timing.add_argument("rows", type=Path)
    timing.add_argument("times", type=Path)
    report.add_argument("times", type=Path)
    report.add_argument("--plot", type=Path)
    args = parser.parse_args()

    if args.command == "rows":
        torch.save(model_rows(), args.rows)
        return
    if args.command == "run":
        if not torch.cuda.is_available():
            parser.error("run needs a CUDA device")
        args.times.write_text(json.dumps(run(torch.load(args.rows))))
    results = json.loads(args.times.read_text())
    print_tables(results)
    if args.command == "report" and args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
