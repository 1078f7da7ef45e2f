"""Signals and the clock, as all ranks agree on them between two steps."""

import contextlib
import signal
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from nla_megatron.compat.devices import device
from nla_megatron.console import say
from nla_megatron.errors import Stopped
from nla_megatron.runtime.ranks import leave_at_exit

SAVE_MINUTES = 20
SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Alarm:
    """Tells a run when to save: because it is to stop, or because `minutes` have passed."""

    def __init__(self, minutes: float) -> None:
        self._minutes = minutes
        self._signal = 0  # that this rank has had
        self.stopped_by = 0  # that all ranks have agreed on

    @contextlib.contextmanager
    def restoring_handlers(self) -> Iterator[None]:
        handlers = {number: signal.getsignal(number) for number in SIGNALS}
        try:
            yield
        finally:
            if not self.stopped_by:  # or a second signal would cut the way out short
                for number, handler in handlers.items():
                    signal.signal(number, handler)

    def set(self, signals: Iterable[signal.Signals] = SIGNALS) -> None:
        self.restart_clock()
        for number in signals:
            signal.signal(number, self._note)

    def restart_clock(self) -> None:
        self._start = time.monotonic()

    def rings(self, step: int) -> bool:
        """All ranks ask after the same step, and get one answer. See `stopped_by`."""
        is_due = time.monotonic() - self._start >= 60 * self._minutes
        votes = torch.tensor([self._signal, is_due], device=device())
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        self.stopped_by, is_due = votes.tolist()
        if self.stopped_by:
            say(f"saving step {step:,} before stopping. Another Ctrl-C stops at once.")
        return bool(self.stopped_by or is_due)

    def stop(self) -> Stopped:
        """Return what to raise, once the run is saved."""
        say("stopped. Repeat the command to go on from there.")
        leave_at_exit(whoever_opened=True)
        return Stopped(self.stopped_by)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT == self._signal:
            raise KeyboardInterrupt
        self._signal = number
