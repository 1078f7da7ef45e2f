"""Several calls in one engine's batch. Whichever of them takes a step, all advance."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from nla_megatron.compat.types import EngineRequest, SamplingParams
from nla_megatron.generation.requests import Decoding, Job

if TYPE_CHECKING:
    from nla_megatron.generation.engine import Engine

SPARE_PLACES = 4
"""What a call that shares leaves free in the batch, and what any call may take."""

QUEUED_A_STEP = 64
"""Requests that cannot start yet are added a few at a time, which a step on the GPU hides."""


class Call:
    """One caller's jobs, each known by its index."""

    def __init__(self, jobs: Sequence[Job], decoding: Decoding, room: int) -> None:
        """It adds requests while the engine holds fewer than `room`."""
        self.decoding, self.room = decoding, room
        self.waiting = deque(enumerate(jobs))
        self.running: dict[int, int] = {}
        """Indices, by the engine's id."""
        self.finished: dict[int, EngineRequest] = {}
        """The engine's records, until they are taken."""

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def take_finished(self) -> dict[int, EngineRequest]:
        finished, self.finished = self.finished, {}
        return finished


class Scheduler:
    def __init__(self, engine: "Engine") -> None:
        self.engine, self._ids = engine, itertools.count()
        self._calls: set[Call] = set()

    @contextlib.contextmanager
    def call(self, jobs: Sequence[Job], decoding: Decoding, *, shares: bool) -> Iterator[Call]:
        """What is unfinished at the end is dropped. A call that `shares` keeps no other waiting."""
        places = self.engine.context.max_requests
        # A short queue keeps the batch full without a request object for every row.
        call = Call(jobs, decoding, places - SPARE_PLACES if shares else 2 * places)
        if not self._calls:
            self.engine.forget()
            self._ids = itertools.count()
        self._calls.add(call)
        try:
            yield call
        finally:
            if call in self._calls:
                self._calls.remove(call)
                self.engine.abandoned.update(call.running)

    def step(self, call: Call) -> None:
        """Add what fits of `call`, and draw one token for every call. The engine is `running()`."""
        if call not in self._calls:
            raise RuntimeError("another call failed in the batch that this one shared. Repeat it.")
        try:
            self._admit(call)
            for record in self.engine.step_modern()["finished_requests"]:
                self._hand_back(record)
        except BaseException:
            self._calls.clear()  # half a step cannot be gone on from
            raise

    def tokens_so_far(self, call: Call) -> dict[int, list[int]]:
        return {i: self.engine.generated_tokens(number) for number, i in call.running.items()}

    def _admit(self, call: Call) -> None:
        engine = self.engine
        most = max(engine.context.max_requests, len(engine.requests) + QUEUED_A_STEP)
        while call.waiting and (
            len(engine.requests) < min(call.room, most) or len(call.running) < SPARE_PLACES
        ):
            index, job = call.waiting.popleft()
            call.running[number := next(self._ids)] = index
            params = _sampling_params(job, call.decoding)
            engine.add_request(number, job.ids, params, offload_params=job.carried)

    def _hand_back(self, record: EngineRequest) -> None:
        self.engine.abandoned.discard(record.request_id)
        # A copy, since the garbage collector may end a call that its owner dropped.
        for call in list(self._calls):
            if record.request_id in call.running:
                call.finished[call.running.pop(record.request_id)] = record


def _sampling_params(job: Job, decoding: Decoding) -> SamplingParams:
    from megatron.core.inference import sampling_params

    return sampling_params.SamplingParams(
        **decoding.filters,
        num_tokens_to_generate=job.limit,
        seed=job.seed,
        return_log_probs=decoding.log_probs,
        skip_prompt_log_probs=True,
    )
