"""Saving when a signal comes, and by the clock, so that little of a run can be lost."""

import contextlib
import math
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron.training.callbacks import Callback, CallbackContext

from nla_megatron.compat.run_seams import after_each_step, loaders_outliving_signals
from nla_megatron.console import is_first_rank
from nla_megatron.runtime.alarm import SIGNALS, Alarm


class Safekeeping(Callback):
    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._alarm = Alarm(math.inf if args.save_interval else args.nla_save_minutes)
        self._timed: list[int] = []  # the steps that the clock saved, and that are still there

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surround `pretrain()`. Raises `Stopped` if a signal ended it."""
        try:
            with (
                self._alarm.restoring_handlers(),
                after_each_step(self._decide),
                loaders_outliving_signals(),
            ):
                yield
        except SystemExit:
            if not self._alarm.stopped_by:
                raise
            raise self._alarm.stop() from None

    def on_train_start(self, context: CallbackContext) -> None:
        args = self._args
        self._alarm.set(
            n for n in SIGNALS if not (args.exit_signal_handler and n == args.exit_signal)
        )

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        """What the clock saved is only insurance, so any later checkpoint takes its place."""
        self._alarm.restart_clock()
        while self._timed and self._timed[0] < context.durable_iteration:
            folder = Path(self._args.save, f"iter_{self._timed.pop(0):07d}")
            if is_first_rank():
                shutil.rmtree(folder, ignore_errors=True)

    def _decide(self, step: int, save: Callable[[], None]) -> bool:
        args = self._args
        # After the last step Megatron is about to save, and to end.
        if step >= args.train_iters or not self._alarm.rings(step):
            return False
        if not self._alarm.stopped_by:
            self._timed.append(step)
        if not args.save_interval or step % args.save_interval:
            save()
        return bool(self._alarm.stopped_by)
