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

from nla_megatron.compat.accumulation import can_fuse_accumulation
from nla_megatron.compat.devices import has_transformer_engine, is_before_ampere, order_gpu_work
from nla_megatron.compat.version import require_megatron
from nla_megatron.console import silenced
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.family import TRANSFORMER_ENGINE
from nla_megatron.models.shape_flags import STEADY_ROUTING, has_fused_gelu
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import use_layout


def megatron_args(architecture: Architecture, layout: Layout, **flags: Any) -> Namespace:
    """Start the ranks, and return the `args` that a pretrain script would have for this model."""
    architecture.require(*layout_flags(layout))
    use_layout(layout)
    from megatron.training.arguments import validate_args

    args = megatron_parser().parse_args([])
    settings = dict(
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
    vars(args).update(settings, typed_flags=list(settings))
    fit_to_architecture(args, architecture, "the model")
    if has_fused_gelu(architecture.flags):
        args.nla_tanh_gelu = True
    vars(args).update(STEADY_ROUTING | flags, typed_flags=[*settings, *flags])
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


def typed_in(parser: ArgumentParser, argv: list[str]) -> list[str]:
    """Return the names of the flags in `argv`, for `args.typed_flags`."""
    blank = Namespace(**{action.dest: None for action in parser._actions})  # so it gets no defaults
    typed, _ = parser.parse_known_args(argv, blank)
    return [name for name, value in vars(typed).items() if value is not None]


def changed_flags(args: Namespace) -> list[str]:
    """Return the names of the flags whose values are not Megatron's defaults."""
    return [name for name, value in _defaults().items() if getattr(args, name, value) != value]


def is_typed(args: Namespace, name: str) -> bool:
    return name in args.typed_flags


def set_defaults(args: Namespace, **values: Any) -> None:
    """Set each flag that the user left alone."""
    vars(args).update({name: value for name, value in values.items() if not is_typed(args, name)})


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
    if not torch.cuda.is_available():
        args.distributed_backend, args.pin_memory = "gloo", False
    if not has_transformer_engine():
        set_defaults(args, transformer_impl="local")
        if args.transformer_impl == "transformer_engine":
            raise InputError(
                "--transformer-impl transformer_engine needs that package and a GPU. Drop the flag."
            )
    if args.transformer_impl == "local":
        args.apply_rope_fusion = args.masked_softmax_fusion = args.moe_grouped_gemm = False
        args.no_persist_layer_norm = True
    if not can_fuse_accumulation():
        args.gradient_accumulation_fusion = False
    shards_activations = args.tensor_model_parallel_size * args.context_parallel_size > 1
    if shards_activations and not (args.use_torch_fsdp2 or args.use_megatron_fsdp):
        order_gpu_work()
    if args.bf16 and is_before_ampere() and not getattr(args, "nla_only_weights", False):
        raise InputError(
            "this GPU is older than Ampere, and cannot compute in bf16. Use --fp16 or --nla-fp32, "
            "or in Python dtype=torch.float16 or torch.float32."
        )


def fit_to_architecture(args: Namespace, architecture: Architecture, model_name: str) -> None:
    """Set the flags that shape the model, and refuse any that the user set otherwise."""
    if architecture.flags.get("attn_logit_softcapping"):  # older ones would leave the cap out
        require_megatron(f"{model_name}, which caps attention's logits,")
    if TRANSFORMER_ENGINE in architecture.refuses:
        set_defaults(args, transformer_impl="local")
    architecture.require(*layout_flags(args), model=model_name)
    for name, value in architecture.all_flags.items():
        given = getattr(args, name, None)
        if name == "max_position_embeddings" and given:
            if architecture.flags["position_embedding_type"] != "learned_absolute":
                continue
        elif architecture.family is None and is_typed(args, name):
            continue  # a checkpoint's flags include its dropout and the like, which may change
        if given != value and is_typed(args, name):
            raise InputError(
                f"{flag_of(name)} is {given}, but {model_name} has {value}. Drop the flag: the "
                "architecture comes from the model."
            )
        setattr(args, name, value)

    # Megatron's default multiple of 128 pads vocabularies that split evenly as they are.
    multiple = 8 * args.tensor_model_parallel_size
    padded = -(-architecture.vocab_size // multiple) * multiple
    args.padded_vocab_size = args.padded_vocab_size or padded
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
    if "|" in (pattern or "") or set(splits) & set(changed_flags(args)):
        return
    counts = _dealt(blocks, stages)
    if pattern:
        bounds = pairwise(accumulate(counts, initial=0))
        args.hybrid_layer_pattern = "|".join(pattern[start:end] for start, end in bounds)
    elif blocks % stages:
        args.pipeline_model_parallel_layout = _pipeline_layout(counts)


def split_like(whole: Architecture, part: Architecture, layout: Layout) -> dict[str, str]:
    """Return flags that put a model's first blocks on the stages where the whole model has them.

    Each stage needs a block, so if the last stages would have none, they take one each.
    """
    stages = layout.pipeline_model_parallel_size
    if stages == 1 or part.blocks == whole.blocks or part.flags.get("hybrid_layer_pattern"):
        return {}
    starts = accumulate(_dealt(whole.blocks, stages), initial=0)
    bounds = [min(start, part.blocks - stages + stage) for stage, start in enumerate(starts)]
    counts = [end - start for start, end in pairwise(bounds)]
    return {"pipeline_model_parallel_layout": _pipeline_layout(counts)}


def _dealt(blocks: int, stages: int) -> list[int]:
    return [blocks // stages + (stage < blocks % stages) for stage in range(stages)]


def _pipeline_layout(counts: list[int]) -> str:
    return "E" + "|".join("t" * count for count in counts) + "L"


def layout_flags(layout: Layout | Namespace) -> list[str]:
    """Return the flags that are on, of those that a family may refuse."""
    is_on = {
        "--pipeline-model-parallel-size": layout.pipeline_model_parallel_size > 1,
        "--context-parallel-size": getattr(layout, "context_parallel_size", 1) > 1,
        "--sequence-parallel": layout.sequence_parallel,
        TRANSFORMER_ENGINE: layout.transformer_impl == "transformer_engine",
    }
    return [flag for flag in is_on if is_on[flag]]
