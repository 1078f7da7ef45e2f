"""Megatron's dynamic engine on a borrowed model: with injection, our sampler and our kernels."""

import contextlib
import logging
from collections.abc import Container, Iterator
from typing import Any

import torch
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import (
    GPTInferenceWrapper,
)
from megatron.core.inference.text_generation_controllers.text_generation_controller import (
    TextGenerationController,
)

from nla_megatron.compat.cuda_graphs import EngineGraphs
from nla_megatron.compat.engine import HookedEngine
from nla_megatron.compat.engine_seams import (
    copy_settings_quickly,
    expect_sharded_logits,
    in_inference_mode,
    keep_scratch_memory_usable,
)
from nla_megatron.compat.flash_attention import (
    leave_new_blocks_uncleared,
    stand_in_for_flash_attention,
)
from nla_megatron.compat.fusion_seams import fused_caching
from nla_megatron.compat.narrow_logits import can_stay_narrow, expect_narrow_logits, narrow_logits
from nla_megatron.compat.state_snapshots import frugal_context
from nla_megatron.compat.types import Controller, Model
from nla_megatron.console import silenced
from nla_megatron.errors import InputError
from nla_megatron.generation.admission import Admission
from nla_megatron.generation.contract import Contract
from nla_megatron.generation.engine_options import EngineOptions, inference_config
from nla_megatron.generation.engine_sampler import set_sampler, vocab_size_of
from nla_megatron.generation.engine_tokenizer import EngineTokenizer
from nla_megatron.generation.step_plans import StepPlanner
from nla_megatron.generation.supervisor import Supervisor
from nla_megatron.kernels.paged_attention import paged_attention
from nla_megatron.kernels.rope import rotate_into_cache
from nla_megatron.models.injector import injector_of
from nla_megatron.models.turns import use_model
from nla_megatron.runtime.host_threads import one_host_thread

for _part in ("engine", "loop", "coordinator"):  # each turns its own chatter on
    logging.getLogger(f"megatron.core.inference.engines.dynamic.{_part}").setLevel("WARNING")


class Engine(HookedEngine):
    """Step it only inside `running()`. Outside, the model is as if it had never met an engine."""

    keeps_prompts_on_host = True

    def __init__(self, model: Model, tokenizer: EngineTokenizer, options: EngineOptions) -> None:
        if options.shard_logits and model.pg_collection.pp.size() > 1:
            raise InputError("--nla-shard-logits needs one pipeline stage. Drop one or the other.")
        lift_requirements()
        keep_scratch_memory_usable()
        copy_settings_quickly()
        self._model, self._options = model, options
        self._graphs = EngineGraphs(model) if options.has_graphs(model) else None
        self.abandoned: set[int] = set()
        """The ids of requests that nobody waits for. They end at their next draw."""
        self._admission = Admission(self)
        settings = inference_config(model, options)
        self._is_narrow = can_stay_narrow(model, settings)
        with self._borrowing(), silenced():
            context = frugal_context(model.config, settings)
            controller = TextGenerationController(GPTInferenceWrapper(model, context), tokenizer)
            if self._is_narrow:
                expect_narrow_logits(controller)
            self.contract = equip(self, controller, options.shard_logits, self.abandoned)
            leave_new_blocks_uncleared(context)
            super().__init__(controller, context)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        stale = self._graphs is not None and self._graphs.weights_have_moved
        if stale:
            self.release_graphs()
        with self._borrowing():
            if stale:
                self.create_cuda_graphs()
            yield

    def may_start_prompt(self) -> bool:
        return self._admission.is_open()

    def forget(self) -> None:
        """Drop all requests, and the prefix cache with them."""
        self.requests.clear()
        self.abandoned.clear()
        self.reset()

    def create_cuda_graphs(self, reset_context: bool = True) -> None:
        if self._graphs:
            with self._graphs.capturing():
                super().create_cuda_graphs(reset_context)

    def release_graphs(self) -> None:
        if self._graphs:
            self._graphs.release()

    @contextlib.contextmanager
    def _borrowing(self) -> Iterator[None]:
        model = self._model
        use_model(model)
        with contextlib.ExitStack() as loan:
            loan.enter_context(in_inference_mode(model))
            loan.enter_context(one_host_thread())
            if torch.cuda.is_available():
                loan.enter_context(fused_caching(model, rotate_into_cache))
            if self._is_narrow:
                loan.enter_context(narrow_logits(model))
            if self._graphs:
                loan.enter_context(self._graphs.installed())
            if self._options.shard_logits:
                hook = model.output_layer.register_forward_pre_hook(_ungathered, with_kwargs=True)
                loan.enter_context(hook)
            yield


def lift_requirements() -> None:
    """Let engines run without flash-attn, and without a GPU."""
    stand_in_for_flash_attention(paged_attention)
    if not torch.cuda.is_available():
        from nla_megatron.compat.cpu_inference import run_engines_on_cpu

        run_engines_on_cpu()


def equip(
    engine: HookedEngine,
    controller: Controller,
    shard_logits: bool = False,
    abandoned: Container[int] = (),
) -> Contract:
    """Give injection and our sampler to an engine whose `__init__` has not run yet."""
    wrapper = controller.inference_wrapped_model
    config, injector = wrapper.inference_context.config, injector_of(wrapper.model)
    contract = Contract(
        sidecar=injector.sidecar if injector else None,
        vocab_size=vocab_size_of(controller),
        max_length=config.max_sequence_length,
        log_probs=not shard_logits,
        prompt_log_probs=not config.materialize_only_last_token_logits,
        speculative=bool(config.num_speculative_tokens),
        dtype=str(controller.model_config.params_dtype),
    )
    if shard_logits:
        expect_sharded_logits(controller, wrapper.tp_group.size())
    supervisor = Supervisor(engine, controller, abandoned)
    group = wrapper.tp_group if shard_logits else None
    set_sampler(controller, group, None if contract.speculative else supervisor)
    planner = StepPlanner(engine, wrapper.inference_context, injector) if injector else None
    engine.hook(controller, supervisor, planner)
    return contract


def _ungathered(
    layer: torch.nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"runtime_gather_output": False}
