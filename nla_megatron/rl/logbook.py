"""What an RL run tells its user, its folder, TensorBoard and W&B."""

import contextlib
import math
import time
from argparse import Namespace
from collections.abc import Iterator
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import orjson
import torch
import torch.distributed as dist

from nla_megatron.compat.writers import open_writers
from nla_megatron.console import is_first_rank, say, silenced
from nla_megatron.data.atomic import atomic_file, check_writable
from nla_megatron.errors import InputError
from nla_megatron.rl.held_out import Evaluation
from nla_megatron.rl.rl_job import RlJob
from nla_megatron.training.curves import FORMAT_VERSION, METRICS, PLOT, Curves

HELD_OUT, SAMPLES = "held_out.jsonl", "samples"
_PANELS = ("reward", "fve", "kl", "length", "logprob_gap")
_SHOWN = {"reward": ".3f", "fve": ".3f", "kl": ".4f", "logprob_gap": ".1e", "malformed": ".0%"}


class Stopwatch(dict[str, float]):
    """Seconds, by the part of a step that took them."""

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self[part] = time.perf_counter() - start


class Logbook:
    def __init__(self, job: RlJob, step: int) -> None:
        self._job, self._folder, settings = job, job.settings.save, job.settings
        for flag, package in (("tensorboard_dir", "tensorboard"), ("wandb_project", "wandb")):
            if settings.logger.get(flag) and not find_spec(package):
                raise InputError(f"--{flag.replace('_', '-')} needs: pip install {package}")
        if board := settings.logger.get("tensorboard_dir"):
            check_writable(Path(board, "events"))
        self._curves = None
        if is_first_rank():
            self._curves = Curves(self._folder, step, panels=_PANELS, held_out=HELD_OUT)
        recorded = {name: str(value) for name, value in vars(settings).items()}
        logger = {"wandb_exp_name": self._folder.resolve().name} | settings.logger
        with silenced():
            self._board, self._wandb = open_writers(
                Namespace(rank=dist.get_rank(), **recorded), **logger
            )
        for line in _plan(job):
            say(line)

    def step(self, step: int, figures: dict[str, float], seconds: Stopwatch) -> None:
        shown = ", ".join(f"{name} {figures[name]:{form}}" for name, form in _SHOWN.items())
        left = timedelta(seconds=round(sum(seconds.values()) * (self._job.steps - step)))
        say(f"step {step:,} of {self._job.steps:,}: {shown}, {left} left")
        if figures["malformed"] == 1:
            say(
                "warning: no answer closed its <explanation> tag and ended, so the reconstructor "
                f"paid for none. Read {self._folder / SAMPLES}, and raise --nla-max-new-tokens."
            )
        if not math.isfinite(figures["grad_norm"] + figures["reconstructor_grad_norm"]):
            say("warning: a gradient was not finite, so that half skipped this step.")
        if self._curves:
            self._curves.add(step, "train", figures)
        self._send(step, figures | {f"seconds/{part}": value for part, value in seconds.items()})

    def held_out(self, step: int, evaluation: Evaluation) -> None:
        figures = evaluation.figures
        say(
            f"step {step:,}, {figures['rows']:,} held-out rows: fve {figures['fve']:.3f} "
            f"(shuffled: {figures['shuffled fve']:.3f}), and by the frozen reconstructor "
            f"{figures['frozen_fve']:.3f} ± {figures['standard_error']:.3f}"
        )
        if self._curves:
            self._curves.add(step, "held out", figures)
            self._curves.draw()
            with atomic_file(self._folder / SAMPLES / f"step_{step:07d}.jsonl") as scratch:
                records = ({"format_version": FORMAT_VERSION} | r for r in evaluation.records)
                scratch.write_bytes(b"".join(orjson.dumps(record) + b"\n" for record in records))
        self._send(step, {f"held_out/{name}": value for name, value in figures.items()})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()

    def _send(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items() if self._board else ():
            self._board.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log(figures, step)


def _plan(job: RlJob) -> list[str]:
    settings, adapters = job.settings, job.verbalizer.adapters
    rates = (f"{half.optimization.lr:g}" for half in (job.verbalizer, job.reconstructor))
    precision = str(settings.layout.params_dtype).removeprefix("torch.")
    return [
        f"training {job.verbalizer.source.name} and {job.reconstructor.source.name} together: "
        f"{adapters.lora if adapters else 'all weights'}",
        f"{len(job.train.numbers):,} vectors of {settings.data}, and {len(job.held_out.numbers):,} "
        f"held out from {job.held_out.samples.activations.path}",
        f"{job.steps:,} steps of {settings.global_batch_size:,} vectors × {settings.group_size} "
        f"explanations at learning rates of {' and '.join(rates)}, in {precision} on "
        f"{dist.get_world_size()} rank(s)",
        f"{settings.save} gets both halves, {METRICS}, {HELD_OUT}, {PLOT} and {SAMPLES}/",
    ]
