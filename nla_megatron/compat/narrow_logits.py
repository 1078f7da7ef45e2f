"""Logits in the model's own precision. Megatron's engine widens them, then copies them again."""

from typing import Any

from megatron.core.inference.config import InferenceConfig
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nla_megatron.compat.patching import Patch, override, overriding
from nla_megatron.compat.types import Context, Controller, Model


def can_stay_narrow(model: Model, settings: InferenceConfig) -> bool:
    config = model.config
    is_whole = config.pipeline_model_parallel_size == 1 and not config.sequence_parallel
    is_plain = settings.materialize_only_last_token_logits and not settings.num_speculative_tokens
    # A head that can write float32 itself loses nothing to rounding.
    return isinstance(model, GPTModel) and is_whole and is_plain and not model.lm_head_can_emit_fp32


def expect_narrow_logits(controller: Controller) -> None:
    """Call this before choosing the controller's sampler."""
    override(controller, _logits_dtype=controller.model_config.params_dtype)
    controller._init_dynamic_sampling_tensors()


def narrow_logits(model: Model) -> Patch:
    def head(
        hidden_states: Tensor, output_weight: Any, inference_context: Context, **unused: Any
    ) -> Tensor:
        last = inference_context.last_token_logits(hidden_states.transpose(0, 1))
        logits, _ = model.output_layer(last[None], weight=output_weight, runtime_gather_output=True)
        logits, buffer = model._scale_logits(logits), inference_context.logits_output_buffer
        return logits if buffer is None else buffer[:, : len(last)].copy_(logits)

    def postprocess(**inputs: Any) -> Tensor:
        return type(model)._postprocess(model, **inputs | {"output_processor": head})

    return overriding(model, _postprocess=postprocess)
