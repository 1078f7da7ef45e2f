"""When waiting requests join a running batch.

The host prepares a step while the GPU runs the one before, unless either has a prompt in it. In a
large batch some request ends at every step, so filling its place at once would end the overlap.
"""

from nla_megatron.compat.engine import HookedEngine

SMALL_BATCH = 64
"""Up to so many running requests, none waits."""

LONGEST_WAIT = 12
"""In steps."""


class Admission:
    """Decides once a step, and from counts alone, so that all ranks agree."""

    def __init__(self, engine: HookedEngine) -> None:
        self._engine, self._step, self._waited, self._is_open = engine, -1, 0, True

    def is_open(self) -> bool:
        context = self._engine.context
        if context.step_count != self._step:
            running = context.total_request_count
            self._step, self._waited = context.step_count, self._waited + 1
            ready = min(len(self._engine.waiting_request_ids), context.max_requests - running)
            # The places that were held empty have by then cost about what the admission will.
            is_due = ready * self._waited >= running or self._waited >= LONGEST_WAIT
            self._is_open = is_due or running <= SMALL_BATCH
            if self._is_open:
                self._waited = 0
        return self._is_open
