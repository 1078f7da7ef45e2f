"""A run's number of steps, fitted to the time that it has."""

import math
import time

import torch
import torch.distributed as dist

from nla_megatron.compat.devices import device


def time_limit_lines(minutes: float | None) -> list[str]:
    """Return what a run's plan says after its number of steps."""
    return [f"it takes as many of them as fit in {minutes:g} minutes"] if minutes else []


class Pace:
    """`steps` is where the run ends: at `most`, or where `minutes` from now will be over."""

    def __init__(self, most: int, minutes: float | None, since: float | None = None) -> None:
        """`since` is an earlier `time.monotonic()` to count from."""
        self.steps = self._most = most
        self._end = None if minutes is None else (since or time.monotonic()) + 60 * minutes
        self._first: tuple[int, float] | None = None

    def seconds_left(self, step: int, seconds_a_step: float) -> float:
        """After the first step, `steps` is not fitted yet, and the time may end long before."""
        limit = math.inf if self._end is None else max(self._end - time.monotonic(), 0)
        return min((self.steps - step) * seconds_a_step, limit)

    def refit(self, step: int) -> bool:
        """All ranks call this after each step, and agree. Return whether there is a time limit."""
        if self._end is None:
            return False
        now = time.monotonic()
        # The first step compiles kernels, so the speed is that of the others.
        first, then = self._first = self._first or (step, now)
        if step > first:
            left = max(int((self._end - now) * (step - first) / (now - then)), 0)
        else:
            left = self._most if now < self._end else 0
        steps = torch.tensor(min(step + left, self._most), device=device())
        dist.all_reduce(steps, dist.ReduceOp.MIN)
        self.steps = int(steps)
        return True
