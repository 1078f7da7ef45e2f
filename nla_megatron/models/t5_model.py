"""Building a `T5Model` from Megatron's flags, with our attention in its layer specs."""

from argparse import Namespace
from dataclasses import replace

import torch.distributed as dist
from megatron.core.models.T5 import T5Model, t5_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.training.argument_utils import core_transformer_config_from_args

from nla_megatron.compat.layer_seams import remove_head_bias
from nla_megatron.models.architecture import Traits
from nla_megatron.models.layer_specs import choose_activation
from nla_megatron.models.norm import Norm, StandaloneNorm
from nla_megatron.models.t5_attention import CrossAttention, SelfAttention


def encoder_spec(layers: int) -> TransformerBlockSubmodules:
    return _stack(t5_spec.encoder_model_with_local_spec(), layers, None)


def decoder_spec(
    layers: int,
    *,
    self_group: dist.ProcessGroup | None = None,
    cross_group: dist.ProcessGroup | None = None,
) -> TransformerBlockSubmodules:
    """Each kind of attention splits its heads over its group, by default the model's."""
    layer: ModuleSpec = t5_spec.decoder_model_with_local_spec()
    layer.submodules.pre_cross_attn_layernorm = StandaloneNorm
    layer.submodules.cross_attention = ModuleSpec(CrossAttention, {"tp_group": cross_group})
    return _stack(layer, layers, self_group)


def _stack(
    layer: ModuleSpec, layers: int, group: dist.ProcessGroup | None
) -> TransformerBlockSubmodules:
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    layer.submodules.self_attention = ModuleSpec(SelfAttention, {"tp_group": group})
    return TransformerBlockSubmodules([layer] * layers, layer_norm=StandaloneNorm)


def build_t5(
    args: Namespace,
    groups: ProcessGroupCollection,
    *,
    encoder: TransformerBlockSubmodules | None = None,
    decoder: TransformerBlockSubmodules | None = None,
) -> T5Model:
    """Return the model that `args` describe. `encoder` and `decoder` replace the layer specs."""
    config, traits = core_transformer_config_from_args(args), Traits.among(vars(args))
    choose_activation(config, traits)
    model = T5Model(
        config=replace(config, num_layers=args.decoder_num_layers),
        encoder_config=config,
        transformer_encoder_layer_spec=encoder or encoder_spec(args.num_layers),
        transformer_decoder_layer_spec=decoder or decoder_spec(args.decoder_num_layers),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        relative_attention_num_buckets=args.relative_attention_num_buckets,
        relative_attention_max_distance=args.relative_attention_max_distance,
        pg_collection=groups,
    )
    if not args.add_bias_linear:
        remove_head_bias(model)
    if scale := traits.output_scale:
        model.decoder.register_forward_hook(lambda _, inputs, hidden: hidden * scale)
    return model
