"""The two steps, around Megatron's own building of a model, that carry out the `nla_` flags."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.models import specs
from nla_megatron.models.families import Flags
from nla_megatron.models.head import mask_padded_vocabulary, use_value_head


def gelu_tanh(values: Tensor) -> Tensor:
    return F.gelu(values, approximate="tanh")


def configure(model_config: Any, flags: Flags) -> None:
    """Give Megatron's model config the layers that its own flags cannot ask for."""
    config = model_config.transformer
    if flags.get("nla_tanh_gelu"):
        config.activation_func, config.bias_activation_fusion = gelu_tanh, False

    local = config.transformer_impl == "local"
    if flags.get("hybrid_layer_pattern"):
        if local and model_config.hybrid_stack_spec is None:
            model_config.hybrid_stack_spec = specs.local_hybrid_spec(config)
    elif flags.get("nla_gemma_sliding_rotary_base"):
        model_config.transformer_layer_spec = partial(
            specs.gemma_spec, sliding_rotary_base=flags["nla_gemma_sliding_rotary_base"]
        )
    elif local and model_config.transformer_layer_spec is None:
        model_config.transformer_layer_spec = specs.decoder_spec


def finish(model: Any, flags: Flags) -> None:
    """Complete a freshly built model chunk. Call this before attaching an injector."""
    if model.pre_process and (scale := flags.get("nla_embedding_scale")):
        # Hugging Face rounds the scale to the model's precision, and Gemma was trained so.
        rounded = torch.tensor(scale, dtype=model.config.params_dtype).item()
        model.embedding.word_embeddings.register_forward_hook(lambda _, ids, out: out * rounded)
    if flags.get("nla_value_head"):
        use_value_head(model)
    elif flags.get("vocab_size"):
        mask_padded_vocabulary(model, flags["vocab_size"])
