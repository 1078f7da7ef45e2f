"""Seams into Megatron's inference engines. Each changes nothing until it is given a callback."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from nla_megatron.compat.patching import wrap
from nla_megatron.errors import InputError

_INFERENCE = "megatron.core.inference"
_ENGINE = f"{_INFERENCE}.engines:DynamicInferenceEngine"
CONTROLLER = (
    f"{_INFERENCE}.text_generation_controllers.text_generation_controller:TextGenerationController"
)


class EngineHooks(Protocol):
    def admit(self, request: Any) -> None:
        """See a new request. An `InputError` fails that request alone, with its message."""

    def forward_pass(self) -> AbstractContextManager[None]:
        """Surround each forward pass, also one that is captured as a CUDA graph or replayed."""


def hook_engine(controller: Any, hooks: EngineHooks) -> None:
    """Call `hooks` from the dynamic engine that is about to be built on `controller`."""
    _call_hooks()
    controller.nla_hooks = hooks


@functools.cache
def _call_hooks() -> None:
    from megatron.core.inference.engines.dynamic.requests import _PROMPT_PREPARATION_ERROR_FIELD

    def admit(original: Any, engine: Any, request: Any) -> Any:
        if hooks := getattr(engine.controller, "nla_hooks", None):
            try:
                hooks.admit(request)
            except InputError as error:
                request.offload_params = {_PROMPT_PREPARATION_ERROR_FIELD: str(error)}
        return original(engine, request)

    def forward(original: Any, controller: Any, *args: Any, **kwargs: Any) -> Any:
        if (hooks := getattr(controller, "nla_hooks", None)) is None:
            return original(controller, *args, **kwargs)
        with hooks.forward_pass():
            return original(controller, *args, **kwargs)

    wrap(f"{_ENGINE}._admit_request", admit)
    wrap(f"{CONTROLLER}._dynamic_step_forward_logits", forward)


@functools.cache
def after_block_hashing(amend: Callable[[Any], None]) -> None:
    """Call `amend(request)` when a prompt is hashed, as it is again on eviction and on resume."""

    def hash_blocks(original: Any, request: Any) -> None:
        original(request)
        amend(request)

    request = f"{_INFERENCE}.inference_request:DynamicInferenceRequest"
    wrap(f"{request}._compute_block_hashes", hash_blocks)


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


def keep_logits_sharded(controller: Any, model: Any) -> None:
    """Skip the all-gather of logits. Call this before choosing the controller's sampler."""
    model.output_layer.register_forward_pre_hook(
        lambda layer, args, kwargs: (args, kwargs | {"runtime_gather_output": False}),
        with_kwargs=True,
    )
    controller.vocab_size //= model.pg_collection.tp.size()
    controller._init_dynamic_sampling_tensors()


@functools.cache
def keep_scratch_memory_usable() -> None:
    """All models share Megatron's scratch buffers. Made in inference mode, they are read-only."""

    def get_tensor(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        with torch.inference_mode(False):
            return original(*args, **kwargs)

    wrap("megatron.core.utils:GlobalMemoryBuffer.get_tensor", get_tensor)
