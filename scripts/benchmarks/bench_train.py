"""Training speed on one GPU, beside Hugging Face with Liger's kernels and an embedding hook.

    python scripts/benchmarks/bench_train.py          # all weights of 8 blocks, against FSDP2
    python scripts/benchmarks/bench_train.py --lora   # rank 64 on all 28, against PEFT

Both train a random model of Qwen2.5-7B's width on the same samples, in bf16 with fp32 weights in
AdamW, and clip gradients. Times are whole optimizer steps. Other flags go to `train`.
"""

import argparse
import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers
from liger_kernel.transformers import apply_liger_kernel_to_qwen2
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils.rnn import pad_sequence
from weightless import MARKER_AT, PROMPT_TOKENS, QWEN_7B, SCALE

from nla_megatron.compat.devices import prepare_machine, to_device
from nla_megatron.console import silenced
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.injection.plan import Mode, Plan
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.lora_settings import Lora
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.memory import release_memory
from nla_megatron.runtime.ranks import forget_layouts, join_ranks
from nla_megatron.weights.lora_checkpoint import LoraRecord

RESPONSES, GLOBAL_BATCH, RANK, WARM_UP = (60, 184), 64, 64, 2


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    peak_gib: float = 0

    @property
    def rate(self) -> float:
        return GLOBAL_BATCH / statistics.median(self.seconds[WARM_UP:])

    def add(self, start: float) -> None:
        self.seconds.append(now() - start)
        self.peak_gib = torch.cuda.max_memory_allocated() / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--steps", type=int, default=5, help=f"after {WARM_UP} that warm up")
    parser.add_argument("--ours", type=int, nargs="+", default=[16, 32], metavar="MICRO_BATCH")
    parser.add_argument("--theirs", type=int, nargs="+", default=[8, 16, 32, 64], metavar="SIZE")
    args, flags = parser.parse_known_args()
    prepare_machine()
    config = transformers.Qwen2Config(**QWEN_7B | ({} if args.lora else {"num_hidden_layers": 8}))
    samples = make_samples()
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", *flags)

    def show(name: str, size: int, timing: Timing) -> Timing:
        figures = f"{timing.rate:7.1f} samples/s, peak {timing.peak_gib:.1f} GiB"
        print(f"{name:14}micro-batch {size:2}:{figures}", flush=True)
        return timing

    ours = [show("ours", n, time_ours(config, samples, n, args, flags)) for n in args.ours]
    our_best = max(ours, key=lambda timing: timing.rate)
    for mode in ("replace", "add"):
        alone = time_injection_alone(samples, mode)
        share = alone * our_best.rate / GLOBAL_BATCH
        print(f"injection alone, {mode} mode: {alone * 1e3:.2f} ms, {share:.2%} of a step")
    theirs = [show("Hugging Face", *row) for row in time_theirs(config, samples, args)]
    their_best = max(theirs, key=lambda timing: timing.rate)
    print(f"at each one's best, ours is {our_best.rate / their_best.rate:.2f}x, ", end="")
    print(f"in {our_best.peak_gib / their_best.peak_gib:.2f} of the memory")


def make_samples() -> list[Sample]:
    """One global batch, so that every step does the same work."""
    random = np.random.default_rng(0)
    prompt = random.integers(QWEN_7B["vocab_size"], size=PROMPT_TOKENS).tolist()
    return [
        Sample(
            prompt + random.integers(QWEN_7B["vocab_size"], size=response).tolist(),
            PROMPT_TOKENS,
            [MARKER_AT],
            random.standard_normal((1, QWEN_7B["hidden_size"]), dtype=np.float32),
        )
        for response in random.integers(*RESPONSES, size=GLOBAL_BATCH, endpoint=True)
    ]


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def start_afresh() -> Timing:
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    return Timing()


def their_model(config: Any, *, lora: bool) -> Any:
    apply_liger_kernel_to_qwen2()
    dtype = torch.bfloat16 if lora else torch.float32
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        if lora:
            options = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
            return peft.get_peft_model(model, options)
    join_ranks()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module, mp_policy=policy, reshard_after_forward=False)
    return model


def time_theirs(
    config: Any, samples: list[Sample], args: argparse.Namespace
) -> Iterator[tuple[int, Timing]]:
    """Yield rising micro-batch sizes with their times, until one does not fit."""
    release_memory()
    model, held = their_model(config, lora=args.lora).train(), SimpleNamespace()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def inject(module: torch.nn.Module, ids: object, embeddings: Tensor) -> Tensor:
        embeddings = embeddings.clone()
        embeddings[:, MARKER_AT] = SCALE * F.normalize(held.vectors)
        return embeddings

    def step(size: int) -> None:
        for batch in itertools.batched(samples, size):
            labels = pad_sequence([torch.tensor(sample.tokens) for sample in batch], True, -100)
            ids = to_device(labels.clamp(min=0))
            labels[:, :PROMPT_TOKENS] = -100
            held.vectors = to_device(torch.from_numpy(np.concatenate([s.vectors for s in batch])))
            # Padding on the right needs no mask, which leaves SDPA its fastest kernel.
            with torch.autocast("cuda", torch.bfloat16, enabled=args.lora):
                loss = model(ids, labels=to_device(labels), use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    model.get_input_embeddings().register_forward_hook(inject)
    with contextlib.suppress(torch.OutOfMemoryError):
        for size in sorted(args.theirs):
            timing = start_afresh()
            for _ in range(WARM_UP + args.steps):
                start = now()
                step(size)
                timing.add(start)
            yield size, timing


def time_ours(
    config: Any, samples: list[Sample], size: int, args: argparse.Namespace, flags: list[str]
) -> Timing:
    from megatron.training.callbacks import Callback

    from nla_megatron.models.megatron_args import fit_to_architecture
    from nla_megatron.training.job import Job
    from nla_megatron.training.pretrain import parse, run_pretrain
    from nla_megatron.training.sample_stream import Rows

    class Clock(Callback):
        def on_train_step_start(self, context: object) -> None:
            self.start = now()

        def on_train_step_end(self, context: object) -> None:
            timing.add(self.start)

    timing, architecture = start_afresh(), Architecture.from_hugging_face(config.to_dict())
    argv = f"""--bf16 --micro-batch-size {size} --global-batch-size {GLOBAL_BATCH} --lr 1e-5
    --train-iters {WARM_UP + args.steps} --hidden-dropout 0 --attention-dropout 0
    --tokenizer-type NullTokenizer"""
    run = parse([*argv.split(), *flags], "train", None)
    fit_to_architecture(run, architecture, "the benchmark")
    sidecar, longest = Sidecar(mode="replace", injection_scale=SCALE), PROMPT_TOKENS + RESPONSES[1]
    lora = Lora.of(architecture, RANK) if args.lora else None
    rows, adapters = Rows(samples, range(GLOBAL_BATCH), 1), lora and LoraRecord(lora, "", "")
    job = Job(sidecar, rows, None, longest, architecture=architecture, adapters=adapters)
    with silenced():
        run_pretrain(run, job, [Clock()])
    forget_layouts()
    return timing


def time_injection_alone(samples: list[Sample], mode: Mode) -> float:
    """Return the seconds that one step's plans take to send, apply and differentiate.

    Nothing else runs, so no launch hides behind other work, as it may in a step.
    """
    work = []
    for batch in itertools.batched(samples, 32):
        sites = torch.cat([torch.arange(len(sample.tokens)) == MARKER_AT for sample in batch])
        vectors = torch.from_numpy(np.concatenate([sample.vectors for sample in batch]))
        hidden = torch.randn(1, len(sites), QWEN_7B["hidden_size"], device="cuda").bfloat16()
        work.append((Plan.from_sites(sites[None], vectors), hidden.requires_grad_()))
    seconds = []
    for _ in range(200):
        start = now()
        for plan, hidden in work:
            written = Plan(to_device(plan.slots), to_device(plan.vectors)).apply(hidden, mode)
            torch.autograd.grad(written, hidden, written)
        seconds.append(now() - start)
    return statistics.median(seconds)


if __name__ == "__main__":
    main()
