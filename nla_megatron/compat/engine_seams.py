"""Patches around Megatron's inference engines: their start, their controller and its sampler."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nla_megatron.compat.layer_seams import configured
from nla_megatron.compat.patching import find, override, overriding, wrap
from nla_megatron.compat.types import Controller, Model, SamplingParams

if TYPE_CHECKING:
    from megatron.core.inference.sampling import Sampling

_INFERENCE = "megatron.core.inference"
CONTROLLER = (
    f"{_INFERENCE}.text_generation_controllers.text_generation_controller:TextGenerationController"
)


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


def before_each_engine(prepare: Callable[[Any, Controller], None]) -> None:
    """Call `prepare(engine, controller)` before a dynamic engine captures its CUDA graphs."""

    def build(
        original: Any, engine: Any, controller: Controller, *args: Any, **kwargs: Any
    ) -> None:
        prepare(engine, controller)
        original(engine, controller, *args, **kwargs)

    wrap(f"{_INFERENCE}.engines:DynamicInferenceEngine.__init__", build)


def set_dynamic_sampler(controller: Controller, sampling: "Sampling") -> None:
    """Make `sampling`, one of Megatron's `Sampling` back ends, draw the controller's tokens."""
    # The engine takes seeds only from a back end of this name, and captures no graph around it.
    override(controller, _sampling=sampling, _sampling_backend="torch")
    override(controller.inference_wrapped_model.inference_context.config, sampling_backend="torch")


def dynamic_sampler(controller: Controller) -> "Sampling | None":
    return getattr(controller, "_sampling", None)  # a static engine's has none


def set_static_sampler(
    controller: Controller, draw: Callable[[Tensor, SamplingParams], Tensor]
) -> None:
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

    override(controller, sample_from_logits=sample_from_logits)


def expect_sharded_logits(controller: Controller, shards: int) -> None:
    """Size the controller's buffers for one shard. Call this before choosing its sampler."""
    controller.vocab_size //= shards
    controller._init_dynamic_sampling_tensors()


@contextlib.contextmanager
def in_inference_mode(model: Model) -> Iterator[None]:
    """Megatron's mode is the whole process's, and an engine would leave it on for every model."""
    from megatron.core.inference.utils import InferenceMode

    with overriding(InferenceMode, _is_active=True), configured(model, training=False):
        yield


@functools.cache
def keep_scratch_memory_usable() -> None:
    """All models share Megatron's scratch buffers. Made in inference mode, they are read-only."""

    def get_tensor(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        with torch.inference_mode(False):
            return original(*args, **kwargs)

    wrap("megatron.core.utils:GlobalMemoryBuffer.get_tensor", get_tensor)


@functools.cache
def copy_settings_quickly() -> None:
    """Megatron deep-copies each request's `SamplingParams` twice, though most are numbers."""

    def deep_copy(params: SamplingParams, memo: Any) -> SamplingParams:
        fields = vars(twin := copy.copy(params))
        for name, value in fields.items():
            if value is not None and not isinstance(value, (int, float)):
                fields[name] = copy.deepcopy(value, memo)
        return twin

    find(f"{_INFERENCE}.sampling_params:SamplingParams").__deepcopy__ = deep_copy


def wrapped_tokenizer(tokenizer: object) -> Any:
    """Return the other library's tokenizer inside one of Megatron's, if there is one."""
    return getattr(getattr(tokenizer, "_tokenizer", None), "tokenizer", None)
