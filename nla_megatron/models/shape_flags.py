"""Which of Megatron's flags say what a model is, and not how it is run."""

import dataclasses
import fnmatch
from collections.abc import Collection

from nla_megatron.models.family import Flags

_SHAPE_FLAGS = """group_query_attention hybrid_layer_pattern max_position_embeddings num_experts
padded_vocab_size position_embedding_type quick_geglu rope_scaling_factor rotary_base rotary_percent
rotary_seq_len_interpolation_factor spec squared_relu swiglu untie_embeddings_and_output_weights
use_rope_scaling vocab_size yarn_* decoder_num_layers relative_attention_*
add_position_embedding use_rotary_position_embeddings bias_gelu_fusion moe_router_dtype""".split()
"""The flags that shape a model besides `TransformerConfig`'s fields, or despite their names."""

_RUN_FLAGS = """*recompute* *cuda_graph* *fusion* *offload* *pipeline* *_parallel* *cp_* fp8* fp4*
*dtype *_impl *_backend* *fuse* *grouped_* *invariant* *kernel *kitchen* *overlap* inference_*
distribute_saved_activations init_model_with_meta_device flash_* symmetric_ar_type use_te_* gtp_*
fp32_residual_connection qk_clip log_max_attention_logit config_logger_dir *mxfp8*
first_last_layers_bf16 moe_token_dispatcher_type moe_*deepep* moe_flex_* moe_hybridep_*
moe_ncclep_* moe_paged_stash* moe_router_padding_* moe_expert_rank_capacity_factor
moe_virtual_expert_load_balance moe_training_matches_inference mtp_* *_mtp*""".split()
"""The fields that say how a model was run or trained, and not what it is."""

STEADY_ROUTING = {
    "moe_expert_capacity_factor": None,
    "moe_pad_expert_input_to_capacity": False,
    "moe_input_jitter_eps": None,
    "moe_router_force_load_balancing": False,
}
"""With these, a token's experts depend neither on chance nor on the rest of its batch."""

OTHER_ACTIVATIONS = ("swiglu", "quick_geglu", "squared_relu")
"""The flags that replace Megatron's default, GELU."""


def shape_flags(flags: Flags) -> Flags:
    """Return those of a run's `flags` that it takes to build the same model under any layout."""
    from megatron.core import ModelParallelConfig
    from megatron.core.transformer import MLATransformerConfig

    def names(config: type) -> set[str]:
        return {field.name for field in dataclasses.fields(config)}

    fields = names(MLATransformerConfig) - names(ModelParallelConfig)
    shape = (fields - _matching(fields, _RUN_FLAGS)) | _matching(flags, _SHAPE_FLAGS)
    found = {name: value for name, value in flags.items() if name in shape}
    if pattern := found.get("hybrid_layer_pattern"):
        # "|" marks the pipeline's stages, and what follows "/" is multi-token prediction.
        layers = pattern.partition("/")[0].replace("|", "")
        found |= {"hybrid_layer_pattern": layers, "num_layers": len(layers)}
    return found


def has_fused_gelu(flags: Flags) -> bool:
    """Megatron's fusion of GELU with a bias is the tanh approximation, and so another function."""
    is_gelu = not any(flags.get(name) for name in OTHER_ACTIVATIONS)
    return is_gelu and all(flags.get(name) for name in ("bias_gelu_fusion", "add_bias_linear"))


def _matching(names: Collection[str], patterns: list[str]) -> set[str]:
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}
