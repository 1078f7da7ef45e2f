"""What an RL run tells its user, its folder, TensorBoard and W&B."""

import contextlib
import math
import time
from argparse import Namespace
from collections.abc import Iterator
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from nla_megatron.compat.writers import open_writers
from nla_megatron.console import is_first_rank, say, silenced
from nla_megatron.data.atomic import check_writable
from nla_megatron.errors import InputError
from nla_megatron.rl.held_out import Evaluation
from nla_megatron.rl.job import RlJob
from nla_megatron.rl.step_checks import why_nothing_was_learnt
from nla_megatron.runtime.pace import time_limit_lines
from nla_megatron.training.run_folder import RunFolder
from nla_megatron.training.run_log import METRICS, PLOT, RunLog, write_json_lines

HELD_OUT, SAMPLES = "held_out.jsonl", "samples"
_PANELS = ("reward", "fve", "unsupported", "kl", "length", "logprob_gap")
_SHOWN = {"reward": ".3f", "fve": ".3f", "kl": ".4f", "logprob_gap": ".1e", "malformed": ".0%"}


class Stopwatch(dict[str, float]):
    """Seconds, by the part of a step that took them."""

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self[part] = self.get(part, 0.0) + time.perf_counter() - start


class Progress:
    def __init__(self, job: RlJob, folder: RunFolder) -> None:
        self._job, self._root = job, folder.root
        self._log = RunLog(folder.root, folder.step, _PANELS, held_out=HELD_OUT)
        self._logger = job.settings.logger
        if "wandb_exp_name" not in self._logger:
            self._logger = self._logger | folder.wandb_names
        for flag, package in (("tensorboard_dir", "tensorboard"), ("wandb_project", "wandb")):
            if self._logger.get(flag) and not find_spec(package):
                raise InputError(f"--{flag.replace('_', '-')} needs: pip install {package}")
        if board := self._logger.get("tensorboard_dir"):
            check_writable(Path(board, "events"))

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Say what the run will do, and keep TensorBoard's and W&B's writers open."""
        recorded = {name: str(value) for name, value in vars(self._job.settings).items()}
        with silenced():
            args = Namespace(rank=dist.get_rank(), **recorded)
            self._board, self._wandb = open_writers(args, **self._logger)
        for line in _plan(self._job):
            say(line)
        try:
            yield
        finally:
            if self._board:
                self._board.close()
            if self._wandb:
                self._wandb.finish()

    def owes_evaluation(self, step: int) -> bool:
        is_due = step % self._job.settings.eval_interval == 0 or step == self._job.steps
        return is_due and step not in self._log.of("held out")

    def step(self, step: int, figures: dict[str, float], seconds: Stopwatch) -> None:
        shown = ", ".join(f"{name} {figures[name]:{form}}" for name, form in _SHOWN.items())
        left = timedelta(seconds=round(self._job.pace.seconds_left(step, sum(seconds.values()))))
        say(f"step {step:,} of {self._job.steps:,}: {shown}, {left} left")
        if cause := why_nothing_was_learnt(figures, self._job.settings):
            say(f"warning: {cause} {self._root / SAMPLES} has some answers.")
        if not math.isfinite(figures["reconstructor_grad_norm"]):
            say("warning: the reconstructor's gradient was not finite, so it skipped this step.")
        self._log.add(step, "train", figures)
        self._send(step, figures | {f"seconds/{part}": value for part, value in seconds.items()})

    def held_out(self, step: int, evaluation: Evaluation) -> None:
        figures = evaluation.figures
        kinds = (kind for kind in ("greedy", "quote", "shuffled") if f"{kind} fve" in figures)
        beside = ", ".join(f"{kind}: {figures[f'{kind} fve']:.3f}" for kind in kinds)
        line = (
            f"step {step:,}, {figures['rows']:,} held-out rows: fve {figures['fve']:.3f} "
            f"({beside}), and by the frozen reconstructor {figures['frozen_fve']:.3f} ± "
            f"{figures['standard_error']:.3f}"
        )
        for kind, name in (("sampled", "unsupported"), ("greedy", "greedy unsupported")):
            if not math.isnan(share := figures.get(name, math.nan)):
                line += f"; {share:.0%} of the {kind} details are not in the text"
        say(line)
        if is_first_rank():
            write_json_lines(self._root / SAMPLES / f"step_{step:07d}.jsonl", evaluation.records)
        self._log.add(step, "held out", figures)
        self._log.draw()
        self._send(step, {f"held_out/{name}": value for name, value in figures.items()})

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
        *time_limit_lines(settings.minutes),
        f"{settings.save} gets both halves, {METRICS}, {HELD_OUT}, {PLOT} and {SAMPLES}/",
    ]
