"""Every change to Megatron's dynamic inference engine, as overrides of one class."""

import functools
from asyncio import Future
from collections.abc import Callable, Collection, Coroutine
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.inference.engines.dynamic import DynamicInferenceEngine, EngineState
from megatron.core.inference.inference_request import DynamicInferenceRequest, Status

from nla_megatron.compat.devices import stop_dumping_stacks
from nla_megatron.compat.engine_seams import CONTROLLER
from nla_megatron.compat.patching import find, override, overriding, require, wrap
from nla_megatron.compat.types import Controller, EngineRequest, SamplingParams
from nla_megatron.errors import InputError

stop_dumping_stacks()  # which importing Megatron's engine turned on

_REQUESTS = "megatron.core.inference.engines.dynamic.requests"
_REQUEST = "megatron.core.inference.inference_request:DynamicInferenceRequest"
_ERROR_FIELD = find(f"{_REQUESTS}:_PROMPT_PREPARATION_ERROR_FIELD")
_salt = find(f"{_REQUESTS}:_weight_scoped_salt")

_BY_ID = SimpleNamespace(detokenize=lambda ids: str(*ids))
# All that the engine schedules on its event loop is to wake a server.
_NO_LOOP = SimpleNamespace(
    create_future=futures.Future,
    create_task=None,
    call_soon_threadsafe=lambda _, wake: wake.close(),
)


class Supervision(Protocol):
    @property
    def ruled(self) -> Collection[int]:
        """The requests whose top log-probabilities are keyed by token id, and not by text."""

    def admit(self, request: EngineRequest) -> None: ...

    def endings(self, request_ids: list[int]) -> dict[int, str]:
        """Return a `finish_reason` for each request that is to end without its latest token."""


class Planning(Protocol):
    def admit(self, request: EngineRequest) -> dict[str, Any] | None:
        """Return a request's new `offload_params`, if any. An `InputError` fails it alone."""

    @staticmethod
    def block_hashes(request: EngineRequest) -> list[int]: ...

    def forward_pass(self) -> AbstractContextManager[None]:
        """Surround each forward pass, also one that is captured as a CUDA graph or replayed."""


def _overrides[Method: Callable[..., Any]](method: Method) -> Method:
    """Megatron would never call an override of a method that it has renamed."""
    require(DynamicInferenceEngine, method.__name__)
    return method


class HookedEngine(DynamicInferenceEngine):
    keeps_prompts_on_host = False
    """Megatron sends each prompt to the GPU and reads it back, which waits for the running step."""

    @staticmethod
    def adopt(engine: DynamicInferenceEngine) -> "HookedEngine":
        """Give these overrides to an engine that a script is building, of whichever subclass."""
        engine.__class__ = type(type(engine).__name__, (HookedEngine, type(engine)), {})
        return engine

    def hook(
        self, controller: Controller, supervisor: Supervision, planner: Planning | None
    ) -> None:
        """Call this before Megatron's `__init__`, which captures the CUDA graphs."""
        self._supervisor, self._planner = supervisor, planner
        self._streams: set[int] = set()
        self._stages: Any = None
        self._world = self._text_tokenizer = None
        if planner:
            _consult_planners(planner.block_hashes)
            controller.nla_planner = planner

    def may_start_prompt(self) -> bool:
        return True

    def generated_tokens(self, request_id: int, start: int = 0) -> list[int]:
        """Return a request's answer from `start` on. Each eviction begins a new part of it."""
        tokens: list[int] = []
        for part in self.requests[request_id].record.requests:
            tokens += part.generated_tokens[start:]
            start = max(0, start - len(part.generated_tokens))
        return tokens

    def disown_cached_prefixes(self) -> None:
        """Keep requests that have not started from using the cache, as after new weights."""
        self._weight_epoch += 1
        waiting = {number: self.requests[number] for number in self.waiting_request_ids}
        with overriding(self, requests=waiting):
            self._resalt_unprefilled_requests()

    def step_without_a_loop(self) -> None:
        """Run `step_modern()` in the caller's thread. In a notebook, Megatron starts a new one."""
        override(self, _loop=_NO_LOOP)

    def keep_ranks_in_step(self) -> None:
        """Turn on two barriers that Megatron's serving loop lacks. All ranks call this."""
        if dist.get_world_size() > 1:
            world: Any = dist.new_group(backend="gloo")
            pipelines: list[Any] = [None] * world.size()
            mine = dist.get_process_group_ranks(self.pg_collection.pp)
            dist.all_gather_object(pipelines, mine, world)
            distinct = [list(ranks) for ranks in sorted(set(map(tuple, pipelines)))]
            self._stages, _ = dist.new_subgroups_by_enumeration(distinct, backend="gloo")
            self._world = world

    @_overrides
    def add_request(
        self,
        request_id: int,
        prompt: str | list[int] | torch.Tensor,
        sampling_params: SamplingParams | None = None,
        *args: Any,
        offload_params: dict[str, Any] | None = None,
        **media: Any,
    ) -> Future[EngineRequest]:
        if args or media or not (self.keeps_prompts_on_host and isinstance(prompt, list)):
            return super().add_request(
                request_id, prompt, sampling_params, *args, offload_params=offload_params, **media
            )
        request = DynamicInferenceRequest(
            request_id=request_id,
            prompt_tokens=torch.from_numpy(np.array(prompt, np.int64)),
            sampling_params=sampling_params,
            offload_params=offload_params,
            block_size_tokens=self.context.block_size_tokens,
            enable_prefix_caching=self.context.enable_prefix_caching,
            block_hash_salt=_salt(self._weight_epoch, None),
        )
        return self._admit_request(request)

    @_overrides
    def _admit_request(self, request: EngineRequest) -> Future[EngineRequest]:
        self._supervisor.admit(request)
        if request.sampling_params.streaming:
            self._streams.add(request.request_id)
        try:
            if self._planner and (carried := self._planner.admit(request)):
                request.offload_params = carried
                request.precomputed_block_hashes = self._planner.block_hashes(request)
        except InputError as error:
            request.offload_params = {_ERROR_FIELD: str(error)}
        return super()._admit_request(request)

    @_overrides
    def _can_schedule_chunked_prefill(self, req: EngineRequest) -> bool:
        has_begun = req.request_id == self.context.chunked_prefill_request_id
        return (has_begun or self.may_start_prompt()) and super()._can_schedule_chunked_prefill(req)

    @_overrides
    def _get_and_clear_stop_word_finished_ids(self, active_request_ids: list[int]) -> set[int]:
        for request_id, reason in self._supervisor.endings(active_request_ids).items():
            if request_id != self.context.chunked_prefill_request_id:  # whose draw is not used
                request = self.get_request(request_id)
                request.finish_reason = request.finish_reason or reason
                self.stop_word_finished_request_ids.add(request_id)
        return super()._get_and_clear_stop_word_finished_ids(active_request_ids)

    @_overrides
    def _process_request_outputs(self, *args: Any, **kwargs: Any) -> Any:
        """Megatron keys top log-probabilities by text, which many parts of characters share."""
        if not self._supervisor.ruled:
            return super()._process_request_outputs(*args, **kwargs)
        own = self.controller.tokenizer
        with overriding(self.controller, tokenizer=own), overriding(self, _text_tokenizer=own):
            return super()._process_request_outputs(*args, **kwargs)

    @_overrides
    def _place_cached_prompt_log_probs(self, request: EngineRequest) -> None:
        """This is the last call before Megatron names a request's top tokens."""
        if self._text_tokenizer is not None:
            by_id = request.request_id in self._supervisor.ruled
            self.controller.tokenizer = _BY_ID if by_id else self._text_tokenizer
        super()._place_cached_prompt_log_probs(request)

    @_overrides
    def _try_send_streaming_partials(self) -> None:
        """After each step, Megatron would go through all requests to find the streams."""
        streams = {n: self.requests[n] for n in self._streams if n in self.requests}
        self._streams = set(streams)
        with overriding(self, requests=streams):
            super()._try_send_streaming_partials()

    @_overrides
    def abort_kv_handoff(self, request_id: int) -> bool:
        """This hears of every abort first. Megatron would still run a queued request's prompt."""
        if super().abort_kv_handoff(request_id):
            return True
        has_begun = request_id == self.context.chunked_prefill_request_id
        if has_begun or request_id not in self.waiting_request_ids:
            return False
        self.waiting_request_ids.remove(request_id)
        self._partial_emit_lengths.pop(request_id, None)
        self.stop_word_finished_request_ids.discard(request_id)
        self.get_request(request_id).status = Status.COMPLETED
        self._complete_request(self.requests.pop(request_id), reply_now=True)
        return True

    @_overrides
    def _run_coroutine_sync(self, coro: Coroutine[None, None, Any]) -> Any:
        if self._loop is not _NO_LOOP:
            return super()._run_coroutine_sync(coro)
        try:
            while True:
                coro.send(None)  # a step awaits nothing but `sleep(0)`
        except StopIteration as finished:
            return finished.value

    @_overrides
    def _collect_gc_while_idle(self) -> None:
        super()._collect_gc_while_idle()
        # An idle stage reads one message a tick, so one whose ticks are slower falls ever further
        # behind, and the next request or signal waits for it to catch up.
        if self._stages is not None:
            dist.barrier(self._stages)

    @_overrides
    async def shutdown(self) -> None:
        # Closing a socket drops its unsent messages, which may be what tells other ranks to stop.
        if self._world is not None and self.state == EngineState.STOPPING:
            dist.barrier(self._world)
        await super().shutdown()


@functools.cache
def _consult_planners(block_hashes: Callable[[EngineRequest], list[int]]) -> None:
    def forward(original: Any, controller: Controller, *args: Any, **kwargs: Any) -> Any:
        planner = getattr(controller, "nla_planner", None)
        with planner.forward_pass() if planner else nullcontext():
            return original(controller, *args, **kwargs)

    def hash_again(original: Any, request: EngineRequest) -> None:  # on eviction, and on resume
        original(request)
        request.precomputed_block_hashes = block_hashes(request)

    wrap(f"{CONTROLLER}._dynamic_step_forward_logits", forward)
    wrap(f"{_REQUEST}._compute_block_hashes", hash_again)
