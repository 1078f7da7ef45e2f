"""Megatron's types, for annotations in modules that must not import Megatron as they load."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatron.core import inference, optimizer, transformer
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.models.T5 import T5Model
    from megatron.training import models

type Model = GPTModel | HybridModel | T5Model
"""One rank's chunk of a model."""

type Config = transformer.TransformerConfig
type ModelConfig = models.gpt.GPTModelConfig | models.hybrid.HybridModelConfig
type LayerSubmodules = transformer.TransformerLayerSubmodules
type Optimizer = optimizer.MegatronOptimizer
type Context = inference.contexts.DynamicInferenceContext
type Controller = (
    inference.text_generation_controllers.text_generation_controller.TextGenerationController
)
type EngineRequest = inference.inference_request.DynamicInferenceRequest
type SamplingParams = inference.sampling_params.SamplingParams
