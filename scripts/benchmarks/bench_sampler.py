"""Time the sampler beside FlashInfer over a grid of cases, eagerly and in CUDA graphs.

Three steps: `rows rows.pt` saves a real model's logits, on any machine. `run rows.pt times.json`
needs a GPU and FlashInfer. `report times.json --plot sampler.png` prints the tables.
"""

import argparse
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

from nla_megatron.sampling import sample, top_p_sampling_from_probs

Route = Callable[[Tensor], object]
Times = dict[str, list[float]]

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
STEPS = 32
MODEL_ROWS = 64
BATCHES = (1, 16, 64, 256, 1024)
MODES = ("graph", "eager")
REPEATS = 41


class Case(NamedTuple):
    probs: bool = False
    flat: bool = False
    top_p: float = 0.95
    top_k: int = 0
    dtype: torch.dtype = torch.float32
    vocab_size: int = 129_280

    @property
    def name(self) -> str:
        words = ["Probabilities" if self.probs else "Logits", "flat" if self.flat else "peaked"]
        words += [f"p = {self.top_p:g}"]
        words += [f"top-k {self.top_k}"] if self.top_k else []
        words += ["bf16"] if self.dtype == torch.bfloat16 else []
        words += [f"V = {self.vocab_size:,}"] if self.vocab_size != Case().vocab_size else []
        return ", ".join(words)


BASE, HALF = Case(), Case(dtype=torch.bfloat16)
CASES = (
    *itertools.starmap(
        Case, itertools.product((True, False), (False, True), (0.1, 0.5, 0.95, 1.0))
    ),
    HALF,
    Case(top_k=50),
    *(Case(vocab_size=size) for size in (32_000, 262_144)),
)


def model_rows() -> Tensor:
    """Return some of the rows of logits that the model makes as it writes on from the openings."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    written = model.generate(
        **tokenizer(list(OPENINGS), padding=True, return_tensors="pt"),
        do_sample=True,
        top_k=0,
        top_p=0.95,
        min_new_tokens=STEPS,
        max_new_tokens=STEPS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    rows = torch.cat(written.logits)
    return rows[torch.randperm(len(rows))[:MODEL_ROWS]].half()


def case_rows(case: Case, real: Tensor) -> Tensor:
    """Return rows to take batches from. Real ones are cut, or widened with their median."""
    logits = torch.randn(max(BATCHES) + MODEL_ROWS, case.vocab_size, device="cuda")
    if not case.flat:
        real = real.cuda().float().repeat(len(logits) // len(real), 1)[:, : case.vocab_size]
        logits[:] = real.median(-1, keepdim=True).values
        logits[:, : real.shape[1]] = real
    return logits.softmax(-1) if case.probs else logits.to(case.dtype)


def routes(case: Case, size: int) -> dict[str, Route]:
    """Return our call and FlashInfer's ways to the same distribution.

    All get `top_p` in a tensor, and their randomness from torch's default generator.
    """
    import flashinfer.sampling as fi  # type: ignore[import-not-found]

    k, p = case.top_k, torch.full((size,), case.top_p, device="cuda")
    nucleus = fi.top_p_sampling_from_probs
    if case.probs:
        return {
            "ours": lambda x: top_p_sampling_from_probs(x, p),
            "flashinfer": lambda x: nucleus(x, p),
        }
    calls: dict[str, Route] = {"ours": lambda x: sample(x, top_k=k, top_p=p)}
    if k:  # its "joint" order is left out, as that draws from another distribution
        calls["flashinfer, top-k first"] = lambda x: fi.top_k_top_p_sampling_from_logits(x, k, p)
        calls["flashinfer, mask"] = lambda x: nucleus(fi.softmax(fi.top_k_mask_logits(x, k)), p)
    else:
        calls["flashinfer, own softmax"] = lambda x: nucleus(fi.softmax(x), p)
        calls["flashinfer, torch's"] = lambda x: nucleus(x.softmax(-1, torch.float32), p)
    return calls


def megatron_route(logits: Tensor) -> Tensor:
    from megatron.core.inference.sampling import TorchSampling

    generator = torch.cuda.default_generators[0]
    return TorchSampling.sample_from_logits(logits, 1.0, 0, BASE.top_p, generator=generator)


def shard_route(logits: Tensor) -> Tensor:
    """Do the work of the first of four ranks, with the exchanges left out."""
    group: Any = SimpleNamespace(rank=lambda: 0, size=lambda: 4)
    with mock.patch.object(torch.distributed, "all_reduce", lambda *_: None):
        return sample(logits[:, : logits.shape[1] // 4], top_p=BASE.top_p, group=group)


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


def graph_times(route: Route, rows: Tensor, size: int, repeats: int = REPEATS) -> list[float]:
    """Return the µs of graphs that each hold one call, replayed on a cold L2 cache."""
    graphs, pool = [torch.cuda.CUDAGraph() for _ in range(repeats)], torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        route(rows[:size])
        torch.cuda.synchronize()
        for seed, batch in enumerate(batches(rows, size, repeats)):
            # FlashInfer's graphs keep the state of their capture, and must not share their luck.
            torch.cuda.default_generators[0].manual_seed(seed)
            graphs[seed].capture_begin(pool)
            try:
                route(batch)
            finally:
                graphs[seed].capture_end()
    for graph in graphs:
        graph.replay()
    filler = torch.empty(2**25, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in graphs]
    torch.cuda._sleep(200_000 * repeats)  # lets the host get ahead, so that its pace is not timed
    for graph, (start, end) in zip(graphs, events, strict=True):
        plain_read(filler)
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(end) for start, end in events]


def eager_times(calls: dict[str, Route], rows: Tensor, size: int, repeats: int = REPEATS) -> Times:
    """Return the µs from making a call to the GPU's having finished it.

    The routes take turns of several calls, as the host's pace drifts.
    """
    times: Times = {name: [] for name in calls}
    for _, (name, route) in itertools.product(range(3 if size < 256 else 1), calls.items()):
        route(rows[:size])
        for batch in batches(rows, size, repeats):
            torch.cuda.synchronize()
            start = time.perf_counter()
            route(batch)
            torch.cuda.synchronize()
            times[name].append(1e6 * (time.perf_counter() - start))
    return times


def measure(case: Case, rows: Tensor, size: int) -> dict[str, Any]:
    calls, repeats = routes(case, size), REPEATS if size < 256 else REPEATS // 3
    graph = {name: graph_times(route, rows, size, repeats) for name, route in calls.items()}
    eager = eager_times(calls, rows, size, repeats)
    if case in (BASE, HALF):
        graph["plain read"] = graph_times(plain_read, rows, size, repeats)
    if case == BASE:
        eager |= eager_times({"Megatron's torch sampler": megatron_route}, rows, size, 5)
    if case == HALF:
        graph["one of four shards"] = graph_times(shard_route, rows, size, 5)
    return {"case": case.name, "batch": size, "graph": graph, "eager": eager}


def run(real: Tensor) -> dict[str, Any]:
    import flashinfer

    cells = []
    for case in CASES:
        rows = case_rows(case, real)
        cells += [measure(case, rows, size) for size in BATCHES]
        torch.cuda.empty_cache()
    versions = (f"{module.__name__} {module.__version__}" for module in (torch, triton, flashinfer))
    return {"machine": ", ".join([torch.cuda.get_device_name(), *versions]), "cells": cells}


def fastest(times: Times, prefix: str, average: Callable[..., float] = statistics.median) -> float:
    return min(average(values) for name, values in times.items() if name.startswith(prefix))


def speed_up(times: Times, average: Callable[..., float] = statistics.median) -> float:
    return fastest(times, "flashinfer", average) / fastest(times, "ours", average)


def compare(times: Times) -> str:
    ours, theirs = fastest(times, "ours"), fastest(times, "flashinfer")
    digits = 1 if ours < 100 else 0
    return f"{ours:.{digits}f} / {theirs:.{digits}f}, {theirs / ours:.2f}×"


def print_tables(results: dict[str, Any]) -> None:
    print(results["machine"])
    for mode in MODES:
        print(f"\n{mode}: median µs of ours / FlashInfer's fastest route, and the speed-up\n")
        print("| Batch |", " | ".join(map(str, BATCHES)), "|\n" + "| --- " * 6 + "|")
        for case, cells in itertools.groupby(results["cells"], lambda cell: cell["case"]):
            row = [cell[mode] for cell in cells]
            print("|", case, "|", " | ".join(map(compare, row)), "|")
            for name in (name for name in row[0] if not name.startswith(("ours", "flashinfer"))):
                print(f"| ({name}) |", " | ".join(f"{fastest(t, name):.1f}" for t in row), "|")
    print("\nThe worst cells, with the speed-up of the means\n")
    ranked = sorted(
        itertools.product(results["cells"], MODES), key=lambda pair: -speed_up(pair[0][pair[1]])
    )
    for cell, mode in ranked[-12:]:
        means = speed_up(cell[mode], statistics.mean)
        print(
            f"{cell['case']}, batch {cell['batch']}, {mode}: {compare(cell[mode])} ({means:.2f}×)"
        )


def plot(results: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, mode, title in zip(panels, MODES, ("In a CUDA graph", "Eager"), strict=True):
        for probs, flat in itertools.product((False, True), repeat=2):
            grid = [
                [speed_up(cell[mode]) for cell in results["cells"] if cell["case"] == case.name]
                for case in CASES
                if case == Case(probs, flat, case.top_p)
            ]
            worst = [min(column) for column in zip(*grid, strict=True)]
            label = Case(probs, flat).name.rsplit(", ", 1)[0]
            panel.semilogx(BATCHES, worst, f"C{probs:d}o{'--' if flat else '-'}", label=label)
        panel.axhline(1, color="k", linewidth=0.8)
        panel.set(title=title, xlabel="Batch")
        panel.set_xticks(BATCHES, map(str, BATCHES))
        panel.grid(alpha=0.3)
    panels[0].set(ylabel="Speed-up over FlashInfer, at the worst p", ylim=(0, None))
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
