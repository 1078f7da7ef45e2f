"""Megatron's `Namespace`, filled in from an architecture, a layout and this machine."""

import contextlib
import functools
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist

from nla_megatron.compat.devices import has_transformer_engine, order_gpu_work
from nla_megatron.compat.version import require_megatron
from nla_megatron.console import silenced
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.shape_flags import STEADY_ROUTING, has_fused_gelu
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import use_layout


def megatron_args(architecture: Architecture, layout: Layout, **flags: Any) -> Namespace:
    """Start the ranks, and return the `args` that a pretrain script would have for this model."""
    if architecture.is_encoder_decoder:
        _check_encoder_decoder_layout(layout)
        flags = {"transformer_impl": "local"} | flags
    use_layout(layout)
    from megatron.training.arguments import validate_args

    args = megatron_parser().parse_args([])
    vars(args).update(
        {name: value for name, value in vars(layout).items() if value and name != "dtype"},
        rank=dist.get_rank(),
        world_size=dist.get_world_size(),
        bf16=layout.params_dtype == torch.bfloat16,
        fp16=layout.params_dtype == torch.float16,
        micro_batch_size=1,
        seq_length=architecture.positions,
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
    with checking_flags(), silenced():  # it prints every setting
        args = validate_args(args)
    if positions == "relative":
        args.position_embedding_type = positions
    return args


@functools.cache
def megatron_parser() -> ArgumentParser:
    from megatron.training.arguments import add_megatron_arguments

    return add_megatron_arguments(ArgumentParser(allow_abbrev=False))


def flag_of(name: str) -> str:
    """Return how `args.<name>` is spelt on the command line."""
    actions = (action for action in megatron_parser()._actions if action.dest == name)
    return next((action.option_strings[0] for action in actions), name)


@functools.cache
def _defaults() -> dict[str, Any]:
    # Not `get_default`, which is wrong for a flag that has a `--no-` twin.
    return vars(megatron_parser().parse_args([]))


def forget_parser() -> None:
    """Call this after adding flags to Megatron's, since a model may have been built before."""
    megatron_parser.cache_clear()
    _defaults.cache_clear()


def is_default(args: Namespace, name: str) -> bool:
    return getattr(args, name, None) == _defaults().get(name)


def set_defaults(args: Namespace, **values: Any) -> None:
    """Set each flag that the user left alone."""
    vars(args).update({name: value for name, value in values.items() if is_default(args, name)})


@contextlib.contextmanager
def checking_flags() -> Iterator[None]:
    """Surround Megatron's checks of its flags, so that a refusal is a message and no traceback."""
    try:
        yield
    except InputError:
        raise
    except (AssertionError, ValueError) as error:
        # Many of its assertions have no message, and then the condition is the best there is.
        cause = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
        raise InputError(f"Megatron refuses these flags: {cause}") from error


def fit_to_machine(args: Namespace) -> None:
    """Switch off what needs a GPU, Transformer Engine or Apex, where there is none."""
    from megatron.core.tensor_parallel import layers

    if not torch.cuda.is_available():
        args.distributed_backend, args.pin_memory = "gloo", False
    if not has_transformer_engine():
        set_defaults(args, transformer_impl="local")
    if args.transformer_impl == "local":
        args.apply_rope_fusion = args.masked_softmax_fusion = args.moe_grouped_gemm = False
        args.no_persist_layer_norm = True
    if not layers._grad_accum_fusion_available:
        args.gradient_accumulation_fusion = False
    shards_activations = args.tensor_model_parallel_size * args.context_parallel_size > 1
    if shards_activations and not (args.use_torch_fsdp2 or args.use_megatron_fsdp):
        order_gpu_work()


def fit_to_architecture(args: Namespace, architecture: Architecture, model_name: str) -> None:
    """Set the flags that shape the model, and refuse any that the user set otherwise."""
    if architecture.flags.get("attn_logit_softcapping"):  # older ones would leave the cap out
        require_megatron(f"{model_name}, which caps attention's logits,")
    for name, value in (architecture.flags | architecture.traits.as_flags()).items():
        given = getattr(args, name, None)
        if name == "max_position_embeddings" and given:
            if architecture.flags["position_embedding_type"] != "learned_absolute":
                continue
        elif architecture.family is None and not is_default(args, name):
            continue  # a checkpoint's flags include its dropout and the like, which may change
        if given != value and not is_default(args, name):
            raise InputError(
                f"{flag_of(name)} is {given}, but {model_name} has {value}. Drop the flag: the "
                "architecture comes from the model."
            )
        setattr(args, name, value)

    # Megatron's default multiple of 128 pads vocabularies that split evenly as they are.
    multiple = 8 * args.tensor_model_parallel_size
    set_defaults(args, padded_vocab_size=-(-architecture.vocab_size // multiple) * multiple)
    check_tensor_parallel_size(args)
    _split_blocks_over_stages(args)


def check_tensor_parallel_size(args: Namespace) -> None:
    heads, size = args.num_attention_heads, args.tensor_model_parallel_size
    groups = args.num_query_groups if args.group_query_attention else heads

    def fits(size: int) -> bool:
        widths = (heads, args.ffn_hidden_size or heads)
        return all(n % size == 0 for n in widths) and 0 in (groups % size, size % groups)

    if not fits(size):
        sizes = ", ".join(str(n) for n in range(1, heads + 1) if fits(n))
        raise InputError(
            f"--tensor-model-parallel-size {size} does not divide this model's {heads} heads, "
            f"{groups} K/V heads and MLP. It takes {sizes}."
        )


def _split_blocks_over_stages(args: Namespace) -> None:
    """Where the user chose no split, deal the blocks out, also if they do not divide evenly."""
    blocks, stages = args.num_layers, args.pipeline_model_parallel_size
    if blocks < stages:
        raise InputError(
            f"--pipeline-model-parallel-size {stages} is more than the {blocks} blocks to run."
        )
    splits = [name for name in vars(args) if "pipeline" in name]
    splits.remove("pipeline_model_parallel_size")
    pattern = getattr(args, "hybrid_layer_pattern", None)
    if "|" in (pattern or "") or not all(is_default(args, name) for name in splits):
        return
    counts = [blocks // stages + (stage < blocks % stages) for stage in range(stages)]
    if pattern:
        bounds = pairwise(accumulate(counts, initial=0))
        args.hybrid_layer_pattern = "|".join(pattern[start:end] for start, end in bounds)
    elif blocks % stages:
        args.pipeline_model_parallel_layout = "E" + "|".join("t" * n for n in counts) + "L"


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
