"""Training speed on one GPU: with injection, without it, and in Hugging Face transformers.

    python scripts/bench_train.py [--transformer-impl local]

All three train the same random model on the same samples, in bf16 with fp32 weights in the
optimizer, and clip gradients. Times are whole optimizer steps, data loading included.
"""

import gc
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from pairing import CONTROL, INJECTED, PLAIN, ratio, turns

from nla_megatron.compat.devices import prepare_machine, to_device
from nla_megatron.console import silenced
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.injection.plan import Mode, Plan
from nla_megatron.models.architecture import Architecture
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.ranks import forget_layouts

CONFIG = transformers.Qwen2Config(  # Qwen2.5-7B, but for the depth
    num_hidden_layers=8,
    hidden_size=3584,
    intermediate_size=18944,
    num_attention_heads=28,
    num_key_value_heads=4,
    vocab_size=152064,
)
PROMPT, SITE, RESPONSES, SCALE = 125, 110, (60, 184), 150.0
MICRO_BATCH, GLOBAL_BATCH = 16, 64
WARM_UP, STEPS = 4, 12
PEAK_FLOPS = 989e12  # dense bf16 on an H100 SXM or an H200


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def step(self) -> float:
        return statistics.median(self.seconds)


def make_samples() -> list[Sample]:
    """One global batch, so that every step does the same work."""
    random = np.random.default_rng(0)
    return [
        Sample(
            random.integers(CONFIG.vocab_size, size=PROMPT + response).tolist(),
            PROMPT,
            [SITE],
            random.standard_normal((1, CONFIG.hidden_size), dtype=np.float32),
        )
        for response in random.integers(*RESPONSES, size=GLOBAL_BATCH, endpoint=True)
    ]


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def time_hugging_face(samples: list[Sample]) -> Timing:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, attn_implementation="sdpa")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def inject(module: torch.nn.Module, ids: object, embeddings: torch.Tensor) -> torch.Tensor:
        embeddings = embeddings.clone()
        embeddings[:, SITE] = SCALE * torch.nn.functional.normalize(vectors)
        return embeddings

    model.get_input_embeddings().register_forward_hook(inject)
    timing = Timing()
    for step in range(WARM_UP + STEPS):
        start = now()
        for batch in itertools.batched(samples, MICRO_BATCH):
            tokens = [torch.tensor(sample.tokens) for sample in batch]
            labels = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-100)
            ids = labels.clamp(min=0).cuda()
            labels[:, :PROMPT] = -100
            vectors = torch.from_numpy(np.concatenate([sample.vectors for sample in batch])).cuda()
            # Padding on the right needs no mask, which leaves SDPA its fastest kernel.
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=labels.cuda(), use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step >= WARM_UP:
            timing.seconds.append(now() - start)
    timing.peak_bytes = torch.cuda.max_memory_allocated()
    return timing


def time_ours(samples: list[Sample], mode: Mode, flags: list[str]) -> dict[str, Timing]:
    """Return the times with injection and without, from steps of one run that take turns."""
    from megatron.training.callbacks import Callback

    from nla_megatron.models.megatron_args import fit_to_architecture
    from nla_megatron.training.job import Job
    from nla_megatron.training.pretrain import parse, run_pretrain
    from nla_megatron.training.sample_stream import Rows

    schedule, apply = [INJECTED] * WARM_UP + turns(), Plan.apply
    timings = {name: Timing() for name in schedule}

    class Clock(Callback):
        steps = 0

        def on_train_step_start(self, context: object) -> None:
            writes = schedule[self.steps] == INJECTED
            Plan.apply = apply if writes else lambda plan, hidden, mode: hidden
            self.start = now()

        def on_train_step_end(self, context: object) -> None:
            if self.steps >= WARM_UP:
                timings[schedule[self.steps]].seconds.append(now() - self.start)
            self.steps += 1

    def with_the_first_steps_batches(forward_step: Callable[..., Any]) -> Callable[..., Any]:
        """A new shuffle changes the packed lengths, and with them the time by more than 1%."""
        batches: list[Any] = []

        def step(data_iterator: Iterator[Any], model: Any) -> Any:
            batches.append(next(data_iterator))
            first = (len(batches) - 1) % (GLOBAL_BATCH // MICRO_BATCH)
            return forward_step(iter([batches[first]]), model)

        return step

    argv = f"""--bf16 --micro-batch-size {MICRO_BATCH} --global-batch-size {GLOBAL_BATCH} --lr 1e-5
    --train-iters {len(schedule)} --hidden-dropout 0 --attention-dropout 0
    --tokenizer-type NullTokenizer"""
    args = parse([*argv.split(), *flags], "train", None)
    fit_to_architecture(args, Architecture.from_hugging_face(CONFIG.to_dict()), "the benchmark")
    sidecar = Sidecar(mode=mode, inject_layer=1, injection_scale=SCALE)
    job = Job(sidecar, Rows(samples, range(GLOBAL_BATCH), 1), None, PROMPT + RESPONSES[1])
    with silenced():
        run_pretrain(args, job, [Clock()], with_the_first_steps_batches)
    forget_layouts()
    Plan.apply = apply
    timings[INJECTED].peak_bytes = torch.cuda.max_memory_allocated()
    return timings


def time_injection_alone(samples: list[Sample], mode: Mode) -> float:
    """Return the seconds that one step's plans take to send, apply and differentiate.

    Nothing else runs, so no launch hides behind other work, as it may in a step.
    """
    work = []
    for batch in itertools.batched(samples, MICRO_BATCH):
        sites = torch.cat([torch.arange(len(sample.tokens)) == SITE for sample in batch])
        vectors = torch.from_numpy(np.concatenate([sample.vectors for sample in batch]))
        hidden = torch.randn(1, len(sites), CONFIG.hidden_size, device="cuda").bfloat16()
        work.append((Plan.from_sites(sites[None], vectors), hidden.requires_grad_()))
    timing = Timing()
    for _ in range(200):
        start = now()
        for plan, hidden in work:
            written = Plan(to_device(plan.slots), to_device(plan.vectors)).apply(hidden, mode)
            torch.autograd.grad(written, hidden, written)
        timing.seconds.append(now() - start)
    return timing.step


def useful_flops(samples: list[Sample]) -> float:
    """Count a step's work on real tokens alone, and the head only where there is loss."""
    width, channels = CONFIG.hidden_size, CONFIG.hidden_size // CONFIG.num_attention_heads
    keys_and_values = 2 * CONFIG.num_key_value_heads * channels
    block = width * (2 * width + keys_and_values + 3 * CONFIG.intermediate_size)
    lengths = np.array([len(sample.tokens) - 1 for sample in samples], dtype=float)
    blocks = CONFIG.num_hidden_layers * (block * lengths.sum() + width * (lengths**2).sum())
    return 6 * (blocks + width * CONFIG.vocab_size * (lengths + 1 - PROMPT).sum())


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def main() -> None:
    prepare_machine()
    samples = make_samples()
    theirs = time_hugging_face(samples)

    def show(name: str, timing: Timing) -> None:
        mfu = useful_flops(samples) / timing.step / PEAK_FLOPS
        rate, speed_up = GLOBAL_BATCH / timing.step, theirs.step / timing.step
        print(
            f"{name:20}{rate:7.1f} samples/s  {speed_up:.2f}x"
            f"  MFU {mfu:.1%}  peak {timing.peak_bytes / 2**30:.1f} GiB",
            flush=True,
        )

    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", *sys.argv[1:])
    show("Hugging Face", theirs)
    for mode in ("replace", "add"):
        release_memory()
        timings = time_ours(samples, mode, sys.argv[1:])
        show(f"ours, {mode} mode", timings[INJECTED])
        for name in (INJECTED, CONTROL):
            cost = ratio(timings[name].seconds, timings[PLAIN].seconds)
            print(f"  {name}: a step takes {cost} times a plain one", flush=True)
        alone = time_injection_alone(samples, mode)
        print(f"  injection alone: {alone * 1e3:.2f} ms, {alone / timings[PLAIN].step:.2%} of one")


if __name__ == "__main__":
    main()
