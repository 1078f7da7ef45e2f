"""What `train` adds to Megatron's loop: progress, the log, and saves on a signal or the clock."""

import contextlib
import io
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch.distributed as dist
from megatron.core.utils import unwrap_model
from megatron.training import get_args
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_train_state
from tqdm import tqdm

from nla_megatron.compat.run_seams import (
    after_each_step,
    before_each_save,
    loaders_outliving_signals,
)
from nla_megatron.compat.schedule import end_pretrain_at, end_schedule_at
from nla_megatron.console import is_first_rank, say
from nla_megatron.runtime.alarm import SIGNALS, Alarm
from nla_megatron.runtime.pace import Pace, time_limit_lines
from nla_megatron.training import megatron_log
from nla_megatron.training.attach import evaluation_batch
from nla_megatron.training.evaluation import GAP
from nla_megatron.training.job import Job
from nla_megatron.training.prompt_sharing import say_if_unshared
from nla_megatron.training.run_folder import RunFolder
from nla_megatron.training.run_log import METRICS, PLOT, RunLog

PANELS = ("lm loss", "mse", "fve", "grad norm", "learning rate")
LINE_SECONDS = 30
LEAST_GAP = 0.002
"""Shuffling the vectors should raise the held-out loss by more than this share of it."""
_PROGRESS = "step {n:,} of {total:,}{postfix}, {remaining} left"


class _Bar(tqdm):
    def end_at(self, step: int) -> None:
        """`reset` would also forget the speed so far."""
        self.total = step


class RunCallback(Callback):
    def __init__(
        self, args: Namespace, job: Job, folder: RunFolder | None, log: RunLog, pace: Pace
    ) -> None:
        self._pace = pace
        self._args, self._job, self._folder, self._log = args, job, folder, log
        self._alarm = Alarm(math.inf if args.save_interval else args.nla_save_minutes)
        self._rang_at: int | None = None
        self._bar, self._next_line = _Bar(disable=True), 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[Self]:
        """Surround `pretrain()`. Raises `Stopped` if a signal ended it."""
        if not (folder := self._folder):
            yield self
            return
        try:
            with (
                self._alarm.restoring_handlers(),
                after_each_step(self._save_if_due),
                before_each_save(lambda step: folder.begin_save(step, keep=step != self._rang_at)),
                loaders_outliving_signals(),
            ):
                yield self
        except SystemExit:
            if not self._alarm.stopped_by:
                raise
            raise self._alarm.stop() from None

    def on_setup_start(self, context: CallbackContext) -> None:
        for line in _plan(self._job, self._args):
            say(line)

    def on_train_start(self, context: CallbackContext) -> None:
        args = self._args
        if not (args.nla_no_packing or args.nla_no_prompt_sharing):
            say_if_unshared(unwrap_model(context.model)[0])
        if self._folder:
            megatrons = args.exit_signal if args.exit_signal_handler else None
            self._alarm.set(number for number in SIGNALS if number != megatrons)
        if is_first_rank():
            if args.nla_minutes:  # the first step does not show how many will fit
                self._next_line = time.monotonic() + LINE_SECONDS
            # A bar would garble a log file, which gets a whole line now and then instead.
            screen = sys.stderr if sys.stderr.isatty() else io.StringIO()
            self._bar = _Bar(
                total=args.train_iters,
                initial=get_train_state().iteration,
                file=screen,
                mininterval=0.5 if screen.isatty() else math.inf,
                bar_format=_PROGRESS + " {bar:20}" * screen.isatty(),
            )

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._rate = context.scheduler.get_lr({}) if context.scheduler else None

    def on_train_step_end(self, context: CallbackContext) -> None:
        figures = _from_last_stage(context.loss_dict)
        if self._pace.refit(get_train_state().iteration + 1):
            end_pretrain_at(steps := self._pace.steps)
            end_schedule_at(context.scheduler, steps * self._args.global_batch_size)
            self._bar.end_at(steps)
        self._bar.set_postfix_str(_in_words(figures), refresh=False)
        self._bar.update()
        if is_first_rank() and not sys.stderr.isatty() and time.monotonic() >= self._next_line:
            say(str(self._bar))
            self._next_line = time.monotonic() + LINE_SECONDS
        norm = None if context.grad_norm is None else float(context.grad_norm)
        more = {"grad norm": norm, "learning rate": self._rate}
        self._log.add(get_train_state().iteration + 1, "train", figures | more)

    def on_eval_start(self, context: CallbackContext) -> None:
        self._first_row = get_train_state().consumed_valid_samples

    def on_eval_end(self, context: CallbackContext) -> None:
        assert self._job.valid
        state, figures = get_train_state(), _from_last_stage(context.total_loss_dict)
        count = len(self._job.valid.numbers)
        epoch = count + -count % evaluation_batch(self._args)
        rows = sum(
            at % epoch < count for at in range(self._first_row, state.consumed_valid_samples)
        )
        say(f"step {state.iteration:,}, {rows:,} held-out rows: {_in_words(figures)}")
        self._log.add(state.iteration, "held out", {"rows": rows} | figures)
        self._log.draw()
        loss = figures["mse" if self._job.is_reconstructor else "lm loss"]
        if state.iteration >= self._args.train_iters and not figures[GAP] > LEAST_GAP * loss:
            say(
                "warning: the model does as well with shuffled vectors as with the true ones, so "
                "it has not learnt to use them. Check the injection scale, and that each row's "
                "text belongs to its vector. Or train for longer."
            )

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        assert self._folder
        self._folder.end_save()
        self._alarm.restart_clock()
        self._log.draw()

    def on_train_end(self, context: CallbackContext) -> None:
        self._bar.close()

    def _save_if_due(self, step: int, save: Callable[[], None]) -> bool:
        """Return whether the run is to stop."""
        args = self._args
        # After the last step Megatron is about to save, and to end.
        if step >= args.train_iters or not self._alarm.rings(step):
            return False
        if not args.save_interval or step % args.save_interval:
            self._rang_at = step
            save()
        return bool(self._alarm.stopped_by)


def _plan(job: Job, args: Namespace) -> list[str]:
    sidecar = job.sidecar
    layer = "" if sidecar.extract_layer is None else f" of block {sidecar.extract_layer}"
    if job.is_reconstructor:
        role = f"a reconstructor{layer}"
    elif sidecar.mode == "add":
        role = f"a verbalizer{layer}, with vectors added after block {sidecar.inject_layer}"
    else:
        scale = f"{sidecar.injection_scale:g}" if sidecar.injection_scale else "raw"
        role = f"a verbalizer{layer}, with vectors in the marker's place at scale {scale}"
    rows = len(job.train.numbers)
    held_out = f"{len(job.valid.numbers):,} held out" if job.valid else "none held out"
    steps = args.train_iters or args.train_samples // args.global_batch_size
    epochs, precision = steps * args.global_batch_size / rows, str(args.params_dtype)
    lines = [
        f"training {role}, from {job.source.name if job.source else 'the flags'}",
        f"{rows:,} rows of {args.nla_data}, and {held_out}",
        f"{steps:,} steps of {args.global_batch_size:,} rows ({epochs:,.2f} epochs) at a learning "
        f"rate of {args.lr:g}, in {precision.removeprefix('torch.')} on {args.world_size} rank(s)",
        *time_limit_lines(args.nla_minutes),
    ]
    if job.adapters:
        lines.insert(1, f"the blocks are frozen, and get {job.adapters.lora}")
    if not args.save:
        return [*lines, "warning: nothing will be saved. Pass --save DIR."]
    interval = (
        f"{args.save_interval:,} steps"
        if args.save_interval
        else f"{args.nla_save_minutes:g} minutes"
    )
    return [
        *lines,
        f"{args.save} gets a checkpoint every {interval}, on Ctrl-C and at the end, with "
        f"{METRICS}, {PLOT} and {megatron_log.FILE}",
    ]


def _from_last_stage(figures: dict[str, Any] | None) -> dict[str, float]:
    """Only the last pipeline stage has them, and the first rank speaks."""
    found = [{name: float(value) for name, value in (figures or {}).items()}]
    if get_args().pipeline_model_parallel_size > 1:
        dist.broadcast_object_list(found, dist.get_world_size() - 1)
    return found[0]


def _in_words(figures: dict[str, float]) -> str:
    words = []
    for name, value in figures.items():
        if name != GAP and not name.startswith("shuffled "):
            chance = figures.get(f"shuffled {name}")
            beside = "" if chance is None else f" (shuffled: {chance:.3f})"
            words.append(f"{name} {value:.3f}{beside}")
    return ", ".join(words)
