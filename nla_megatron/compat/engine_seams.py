"""Seams into Megatron's inference engines. Each changes nothing until it is given a callback."""

import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor

from nla_megatron.compat.layer_seams import configured
from nla_megatron.compat.patching import overriding, wrap
from nla_megatron.errors import InputError

_INFERENCE = "megatron.core.inference"
_ENGINE = f"{_INFERENCE}.engines:DynamicInferenceEngine"
_REQUEST = f"{_INFERENCE}.inference_request:DynamicInferenceRequest"
CONTROLLER = (
    f"{_INFERENCE}.text_generation_controllers.text_generation_controller:TextGenerationController"
)


class EngineHooks(Protocol):
    def admit(self, request: Any) -> dict[str, Any] | None:
        """Return what a new request is to carry as its `offload_params`, or None to leave it.

        An `InputError` fails that request alone, with its message.
        """

    def forward_pass(self) -> AbstractContextManager[None]:
        """Surround each forward pass, also one that is captured as a CUDA graph or replayed."""


def hook_engine(controller: Any, hooks: EngineHooks, hashes: Callable[[Any], list[int]]) -> None:
    """Call `hooks` from the dynamic engine that is about to be built on `controller`.

    A prompt's blocks get `hashes(request)`, as they do again on eviction and on resume.
    """
    _call_hooks(hashes)
    controller.nla_hooks = hooks


@functools.cache
def _call_hooks(hashes: Callable[[Any], list[int]]) -> None:
    from megatron.core.inference.engines.dynamic.requests import _PROMPT_PREPARATION_ERROR_FIELD

    def admit(original: Any, engine: Any, request: Any) -> Any:
        if hooks := getattr(engine.controller, "nla_hooks", None):
            try:
                if carried := hooks.admit(request):
                    request.offload_params = carried
                    request.precomputed_block_hashes = hashes(request)
            except InputError as error:
                request.offload_params = {_PROMPT_PREPARATION_ERROR_FIELD: str(error)}
        return original(engine, request)

    def forward(original: Any, controller: Any, *args: Any, **kwargs: Any) -> Any:
        if (hooks := getattr(controller, "nla_hooks", None)) is None:
            return original(controller, *args, **kwargs)
        with hooks.forward_pass():
            return original(controller, *args, **kwargs)

    def hash_blocks(original: Any, request: Any) -> None:
        original(request)
        request.precomputed_block_hashes = hashes(request)

    wrap(f"{_ENGINE}._admit_request", admit)
    wrap(f"{CONTROLLER}._dynamic_step_forward_logits", forward)
    wrap(f"{_REQUEST}._compute_block_hashes", hash_blocks)


def before_each_context(prepare: Callable[[], None]) -> None:
    """Call `prepare()` ahead of an inference context, the first part of any engine."""
    _before(f"{_INFERENCE}.contexts:BaseInferenceContext.__init__", prepare)


def before_static_serving(check: Callable[[], None]) -> None:
    """Call `check()` ahead of the static engine, and of the Flask server that is built on it."""
    _before(f"{_INFERENCE}.engines:StaticInferenceEngine.__init__", check)
    _before(f"{_INFERENCE}.text_generation_server:MegatronServer.__init__", check)


def _before(target: str, callback: Callable[[], None]) -> None:
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        callback()
        return original(*args, **kwargs)

    wrap(target, call)


def before_each_engine(prepare: Callable[[Any, Any], None]) -> None:
    """Call `prepare(engine, controller)` before a dynamic engine captures its CUDA graphs."""

    def build(original: Any, engine: Any, controller: Any, *args: Any, **kwargs: Any) -> None:
        prepare(engine, controller)
        original(engine, controller, *args, **kwargs)

    wrap(f"{_ENGINE}.__init__", build)


def set_dynamic_sampler(controller: Any, sampling: Any) -> None:
    """Make `sampling`, one of Megatron's `Sampling` back ends, draw the controller's tokens."""
    controller._sampling = sampling
    # The engine takes seeds only from a back end of this name, and captures no graph around it.
    controller._sampling_backend = "torch"
    controller.inference_wrapped_model.inference_context.config.sampling_backend = "torch"


def set_static_sampler(controller: Any, draw: Callable[[Tensor, Any], Tensor]) -> None:
    """Make the static engine take its tokens from `draw(logits, sampling_params)`."""
    stock = functools.partial(type(controller).sample_from_logits, controller)

    def sample_from_logits(
        last_token_logits: Tensor, sampling_params: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        params = kwargs.pop("common_inference_params", None) or sampling_params
        if params.top_n_logprobs > 0:  # the stock method also records those
            greedy = replace(params, top_k=1, top_p=0.0, return_prompt_top_n_logprobs=False)
            stock(last_token_logits, greedy, *args, **kwargs)
        return draw(last_token_logits, params)

    controller.sample_from_logits = sample_from_logits


def expect_sharded_logits(controller: Any, shards: int) -> None:
    """Size the controller's buffers for one shard. Call this before choosing its sampler."""
    controller.vocab_size //= shards
    controller._init_dynamic_sampling_tensors()


@contextlib.contextmanager
def in_inference_mode(model: Any) -> Iterator[None]:
    """Megatron's mode is the whole process's, and an engine would leave it on for every model."""
    from megatron.core.inference.utils import InferenceMode

    with overriding(InferenceMode, _is_active=True), configured(model, training=False):
        yield


def step_without_a_loop(engine: Any) -> None:
    """Let `step_modern()` run in the caller's thread, and leave nothing on any event loop.

    In a notebook, whose loop is running, Megatron would start a thread for each step.
    """

    def run(step: Coroutine[None, None, Any]) -> Any:
        try:
            while True:
                step.send(None)  # a step awaits nothing but `sleep(0)`
        except StopIteration as finished:
            return finished.value

    engine._run_coroutine_sync = run
    # What the engine schedules only wakes a server's loop.
    engine._loop = SimpleNamespace(
        create_future=Future, create_task=None, call_soon_threadsafe=lambda _, wake: wake.close()
    )


@functools.cache
def keep_scratch_memory_usable() -> None:
    """All models share Megatron's scratch buffers. Made in inference mode, they are read-only."""

    def get_tensor(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        with torch.inference_mode(False):
            return original(*args, **kwargs)

    wrap("megatron.core.utils:GlobalMemoryBuffer.get_tensor", get_tensor)
