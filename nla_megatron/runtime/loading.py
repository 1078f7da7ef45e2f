"""Building a Megatron model outside `pretrain()`, and filling it with weights."""

import contextlib
import io
import logging
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nla_megatron.compat.devices import device
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.runtime import checkpoints
from nla_megatron.runtime.arguments import (
    checking_flags,
    fit_to_architecture,
    fit_to_machine,
    megatron_parser,
)
from nla_megatron.runtime.layout import Layout, start_ranks
from nla_megatron.runtime.shape import STEADY_ROUTING, has_fused_gelu
from nla_megatron.runtime.source import ModelSource


def load_model(
    source: ModelSource, layout: Layout, *, up_to: int | None = None, **flags: Any
) -> Any:
    """Return this rank's stage of the model, in eval mode. `flags` are Megatron's.

    With `up_to`, only blocks 0 to `up_to` are built, as in `Architecture.up_to`.
    """
    architecture = source.architecture if up_to is None else source.architecture.up_to(up_to)
    model = build_model(megatron_args(architecture, layout, perform_initialization=False, **flags))
    load_weights([model], source, architecture)
    return model


def megatron_args(architecture: Architecture, layout: Layout, **flags: Any) -> Namespace:
    """Start the ranks, and return the `args` that a pretrain script would have for this model."""
    if architecture.is_encoder_decoder:
        _check_encoder_decoder_layout(layout)
        flags = {"transformer_impl": "local"} | flags
    start_ranks(layout)
    from megatron.training.arguments import validate_args

    args = megatron_parser().parse_args([])
    vars(args).update(
        {name: value for name, value in vars(layout).items() if value and name != "dtype"},
        rank=dist.get_rank(),
        world_size=dist.get_world_size(),
        bf16=layout.params_dtype == torch.bfloat16,
        fp16=layout.params_dtype == torch.float16,
        micro_batch_size=1,
        seq_length=architecture.flags["max_position_embeddings"],
        hidden_dropout=0.0,
        attention_dropout=0.0,
        gradient_accumulation_fusion=False,  # it needs the buffers of a training run
        # These compile for each new shape, and inference sees many.
        bias_dropout_fusion=False,
        bias_gelu_fusion=False,
        bias_swiglu_fusion=False,
        # The default reserves NVLink multicast memory, which only Megatron's inference layers use.
        inference_moe_token_dispatcher_type="nccl",
    )
    fit_to_architecture(args, architecture, "the model")
    if has_fused_gelu(architecture.flags):
        args.nla_tanh_gelu = True
    vars(args).update(STEADY_ROUTING | flags)
    fit_to_machine(args)
    positions = args.position_embedding_type
    if positions == "relative":
        # Megatron refuses these without Transformer Engine, but our attention has them.
        args.position_embedding_type = "none"
    with checking_flags(), contextlib.redirect_stdout(io.StringIO()):  # it prints every setting
        args = validate_args(args)
    if positions == "relative":
        args.position_embedding_type = positions
    return args


def _check_encoder_decoder_layout(layout: Layout) -> None:
    unsupported = {
        "--pipeline-model-parallel-size": layout.pipeline_model_parallel_size > 1,
        "--sequence-parallel": layout.sequence_parallel,
        "--transformer-impl transformer_engine": layout.transformer_impl == "transformer_engine",
    }
    if flag := next((flag for flag, given in unsupported.items() if given), None):
        raise InputError(
            f"{flag} is not supported for an encoder-decoder model. Drop it: such a model takes "
            "--tensor-model-parallel-size."
        )


def build_model(args: Namespace) -> Any:
    """Return this rank's stage of the model that `args` describe, in eval mode."""
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training.argument_utils import model_config_from_args

    from nla_megatron.models.building import configure, finish
    from nla_megatron.models.t5.building import build_t5

    # GPTModel announces its successor each time that one is built.
    logging.getLogger("megatron.core.models.gpt.gpt_model").setLevel(logging.ERROR)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    if args.decoder_num_layers:
        model = build_t5(args, groups)
    else:
        with checking_flags():
            config = model_config_from_args(args)
            configure(config, vars(args))
            model = config.get_builder_cls()(config).build_model(groups)
    finish(model, vars(args))
    return model.to(device(), args.params_dtype).eval()


def load_weights(chunks: Sequence[Any], source: ModelSource, architecture: Architecture) -> None:
    """Fill `chunks`, built as `architecture`. A value head that `source` lacks stays as it is."""
    from nla_megatron.runtime.safetensors_io import import_weights

    new_head = architecture.has_value_head and not source.architecture.has_value_head
    skip = "output_layer.weight" if new_head else None
    if source.checkpoint:
        blocks = source.architecture.blocks
        checkpoints.load_weights(chunks, source.checkpoint, blocks=blocks, skip=skip)
    else:
        assert source.hf_folder is not None
        import_weights(chunks, source.hf_folder, architecture, skip=skip)
