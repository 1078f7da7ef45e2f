"""Saving when a signal comes, and by the clock, so that little of a run can be lost."""

import contextlib
import shutil
import signal
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.training.callbacks import Callback, CallbackContext

from nla_megatron.compat.devices import device
from nla_megatron.compat.run_seams import after_each_step, loaders_outliving_signals
from nla_megatron.console import is_first_rank, say
from nla_megatron.errors import Stopped
from nla_megatron.runtime.ranks import leave_at_exit

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Safekeeping(Callback):
    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._signal = 0  # that this rank has had
        self._stopped_by = 0  # that all ranks have agreed on
        self._timed: list[int] = []  # the steps that the clock saved, and that are still there

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surround `pretrain()`. Raises `Stopped` if a signal ended it."""
        handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        try:
            with after_each_step(self._decide), loaders_outliving_signals():
                yield
        except SystemExit:
            if not self._stopped_by:
                raise
            say("stopped. Repeat the command to go on from there.")
            leave_at_exit(whoever_opened=True)
            raise Stopped(self._stopped_by) from None
        finally:
            if not self._stopped_by:  # or a second signal would cut the way out short
                for number, handler in handlers.items():
                    signal.signal(number, handler)

    def on_train_start(self, context: CallbackContext) -> None:
        self._last_save = time.monotonic()
        for number in _SIGNALS:
            if not (self._args.exit_signal_handler and number == self._args.exit_signal):
                signal.signal(number, self._note)

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        """What the clock saved is only insurance, so any later checkpoint takes its place."""
        self._last_save = time.monotonic()
        while self._timed and self._timed[0] < context.durable_iteration:
            folder = Path(self._args.save, f"iter_{self._timed.pop(0):07d}")
            if is_first_rank():
                shutil.rmtree(folder, ignore_errors=True)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT == self._signal:
            raise KeyboardInterrupt
        self._signal = number

    def _decide(self, step: int, save: Callable[[], None]) -> bool:
        args = self._args
        if step >= args.train_iters:  # Megatron is about to save, and to end
            return False
        minutes = (time.monotonic() - self._last_save) / 60
        is_due = not args.save_interval and minutes >= args.nla_save_minutes
        votes = torch.tensor([self._signal, is_due], device=device())
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        self._stopped_by, is_due = votes.tolist()
        if self._stopped_by:
            say(f"saving step {step:,} before stopping. Another Ctrl-C stops at once.")
            if not args.save_interval or step % args.save_interval:
                save()
        elif is_due:
            self._timed.append(step)
            save()
        return bool(self._stopped_by)
