"""Seams into the life of one dynamic engine's requests. Open them before the engine is built."""

import copy
import functools
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from nla_megatron.compat.patching import overriding

_BY_ID = SimpleNamespace(detokenize=lambda ids: str(*ids))


def on_admission(engine: Any, notice: Callable[[Any], None]) -> None:
    """Call `notice(request)` for each new request."""

    def admit(request: Any) -> Any:
        notice(request)
        return type(engine)._admit_request(engine, request)

    engine._admit_request = admit


def generated_tokens(engine: Any, request_id: int, start: int) -> list[int]:
    """Return a request's answer from `start` on. Each eviction begins a new part of its record."""
    tokens: list[int] = []
    for part in engine.requests[request_id].record.requests:
        tokens += part.generated_tokens[start:]
        start = max(0, start - len(part.generated_tokens))
    return tokens


def end_requests_early(engine: Any, endings: Callable[[list[int]], dict[int, str]]) -> None:
    """After each draw, end the requests that `endings(active ids)` gives a `finish_reason`.

    They do not get the token that was just drawn.
    """
    stock = engine._get_and_clear_stop_word_finished_ids

    def finished(request_ids: list[int]) -> set[int]:
        for request_id, reason in endings(request_ids).items():
            if request_id != engine.context.chunked_prefill_request_id:  # whose draw is not used
                request = engine.get_request(request_id)
                request.finish_reason = request.finish_reason or reason
                engine.stop_word_finished_request_ids.add(request_id)
        return stock(request_ids)

    engine._get_and_clear_stop_word_finished_ids = finished


def disown_cached_prefixes(engine: Any) -> None:
    """Keep requests that are yet to start from all that is cached, as after new weights."""
    engine._weight_epoch += 1
    waiting = {request_id: engine.requests[request_id] for request_id in engine.waiting_request_ids}
    with overriding(engine, requests=waiting):
        engine._resalt_unprefilled_requests()


def name_top_tokens_by_id(engine: Any, request_ids: Collection[int]) -> None:
    """Megatron keys top log-probabilities by text, which many parts of characters share."""
    stock, place = engine._process_request_outputs, engine._place_cached_prompt_log_probs

    def process(*args: Any, **kwargs: Any) -> Any:
        if not request_ids:
            return stock(*args, **kwargs)
        controller, tokenizer = engine.controller, engine.controller.tokenizer

        def turn_to(request: Any) -> None:
            """Stands in for the call that comes just before a request's tokens are named."""
            controller.tokenizer = _BY_ID if request.request_id in request_ids else tokenizer
            place(request)

        with (
            overriding(controller, tokenizer=tokenizer),
            overriding(engine, _place_cached_prompt_log_probs=turn_to),
        ):
            return stock(*args, **kwargs)

    engine._process_request_outputs = process


def drop_aborted_requests(engine: Any) -> None:
    """Megatron leaves an aborted request in its queue, and still runs the prompt."""
    from megatron.core.inference.inference_request import Status

    stock = engine.abort_kv_handoff  # the first to hear of any abort

    def abort(request_id: int) -> bool:
        if stock(request_id):
            return True
        is_begun = request_id == engine.context.chunked_prefill_request_id
        if is_begun or request_id not in engine.waiting_request_ids:
            return False
        engine.waiting_request_ids.remove(request_id)
        engine._partial_emit_lengths.pop(request_id, None)
        engine.stop_word_finished_request_ids.discard(request_id)
        engine.get_request(request_id).status = Status.COMPLETED
        engine._complete_request(engine.requests.pop(request_id), reply_now=True)
        return True

    engine.abort_kv_handoff = abort


def keep_prompts_on_the_host(engine: Any) -> None:
    """Megatron sends each prompt to the GPU and reads it back, which waits for the running step."""
    from megatron.core.inference.engines.dynamic.requests import _weight_scoped_salt
    from megatron.core.inference.inference_request import DynamicInferenceRequest

    stock = engine.add_request

    def add(number: int, prompt: Any, params: Any, offload_params: Any = None, **media: Any) -> Any:
        if media or not isinstance(prompt, list):
            return stock(number, prompt, params, offload_params=offload_params, **media)
        request = DynamicInferenceRequest(
            request_id=number,
            prompt_tokens=torch.from_numpy(np.array(prompt, np.int64)),
            sampling_params=params,
            offload_params=offload_params,
            block_size_tokens=engine.context.block_size_tokens,
            enable_prefix_caching=engine.context.enable_prefix_caching,
            block_hash_salt=_weight_scoped_salt(engine._weight_epoch, None),
        )
        return engine._admit_request(request)

    engine.add_request = add


def gate_admission(engine: Any, is_open: Callable[[], bool]) -> None:
    """Start no new prompt while `is_open()` is false."""
    stock = engine._can_schedule_chunked_prefill

    def can_schedule(request: Any) -> bool:
        is_begun = request.request_id == engine.context.chunked_prefill_request_id
        return (is_begun or is_open()) and stock(request)

    engine._can_schedule_chunked_prefill = can_schedule


@functools.cache
def copy_settings_quickly() -> None:
    """Megatron deep-copies a request's twice, field by field, though nearly all are numbers."""
    from megatron.core.inference.sampling_params import SamplingParams

    def deep_copy(params: Any, memo: Any) -> Any:
        fields = vars(twin := copy.copy(params))
        for name, value in fields.items():
            if value is not None and not isinstance(value, (int, float)):
                fields[name] = copy.deepcopy(value, memo)
        return twin

    SamplingParams.__deepcopy__ = deep_copy
