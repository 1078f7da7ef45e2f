"""A small model and a few samples that fit any layout, and put sites where layouts break."""

import math
import zlib
from argparse import Namespace
from collections.abc import Sequence

import numpy as np
import torch

from nla_megatron.compat.types import Model
from nla_megatron.console import say
from nla_megatron.models.lora_settings import ADAPTERS
from nla_megatron.models.megatron_args import flag_of, is_typed, megatron_parser, set_defaults
from nla_megatron.models.shape_flags import OTHER_ACTIVATIONS, STEADY_ROUTING
from nla_megatron.prompts.samples import Sample
from nla_megatron.weights.pieces import pieces

VOCAB_SIZE = 251  # a prime, so that every layout pads it
MARKER = 7
SCALE = 3.0
SHALLOW = 8
"""Blocks. Up to this many, depth needs no allowance."""

_CENTRES = {"out_norm": 1, "scalar": 1, "gains": 1, "A_log": -3}
"""Of the vectors in some families' layers. A low `A_log` lets a state outlast a few tokens."""

_AFTER_A_NORM = ("out_proj.weight", "_bda.norm.weight", "token.norm.weight")
"""A branch that ends in a norm would add as much as the stream holds, errors and all."""

_GROUPS_OF_A_REAL_RUN = {
    *("checkpointing", "data and dataloader", "learning rate and weight decay"),
    *("logging", "profiling", "tokenizer", "validation"),
}
_FLAGS_OF_A_REAL_RUN = """nla_data nla_valid_data nla_hf_model nla_freeze_embeddings
micro_batch_size global_batch_size step_batch_size_schedule train_iters train_samples
iterations_to_skip exit_interval hidden_size ffn_hidden_size kv_channels num_attention_heads
moe_ffn_hidden_size nla_adapter_base""".split()


def drop_the_real_run(args: Namespace, *, has_family: bool) -> None:
    """Forget a real run's data, schedule, files and widths. Its layout and kind of layer stay."""
    if not (args.hidden_size or has_family):  # the flags describe no model, so take Llama's layers
        set_defaults(args, normalization="RMSNorm", add_bias_linear=False)
        set_defaults(args, swiglu=not any(getattr(args, name) for name in OTHER_ACTIVATIONS))
    parser = megatron_parser()
    groups = [group for group in parser._action_groups if group.title in _GROUPS_OF_A_REAL_RUN]
    names = [action.dest for group in groups for action in group._group_actions]
    names = list(dict.fromkeys(_FLAGS_OF_A_REAL_RUN + names))
    if ignored := [name for name in names if is_typed(args, name)]:
        say(f"verify makes its own model and data, and ignores {' '.join(map(flag_of, ignored))}")
        vars(args).update({name: parser.get_default(name) for name in ignored})
        args.typed_flags = [name for name in args.typed_flags if name not in ignored]


def shape_problem(args: Namespace) -> None:
    """Size the model and the batch for the layout."""
    tensor, pipeline = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    context = args.context_parallel_size
    # All-to-all context parallelism deals out the K/V heads as well.
    takers = context if any("a2a" in kind for kind in args.cp_comm_type) else 1
    heads = 2 * tensor * math.lcm(2, takers)
    if args.expert_model_parallel_size > 1:
        set_defaults(args, num_experts=2 * args.expert_model_parallel_size)
    if not args.hybrid_layer_pattern:
        chunks = args.num_virtual_stages_per_pipeline_rank or 2
        per_chunk = args.num_layers_per_virtual_pipeline_stage or 1
        fewest, multiple = max(4, (args.nla_inject_layer or 0) + 2), pipeline * chunks * per_chunk
        set_defaults(args, num_layers=fewest + -fewest % multiple)
    # Fewer K/V heads than tensor-parallel ranks are split another way, so such a number stands.
    groups = args.num_query_groups if args.group_query_attention else None
    vars(args).update(
        hidden_size=16 * heads,
        num_attention_heads=heads,
        group_query_attention=True,
        num_query_groups=groups if groups and groups < tensor else heads // 2,
        ffn_hidden_size=32 * heads,
        seq_length=16 * tensor * context,
        micro_batch_size=2,
    )
    if not args.max_position_embeddings:  # giving it asks for Megatron's learned positions
        args.max_position_embeddings = args.seq_length
        set_defaults(args, position_embedding_type="rope")
    # Two micro-batches for each stage, so that several are in flight at once.
    micro_batches = 2 * args.world_size // (tensor * context)
    args.global_batch_size = micro_batches * args.micro_batch_size
    args.tokenizer_type, args.vocab_size = "NullTokenizer", VOCAB_SIZE
    args.padded_vocab_size = math.ceil(VOCAB_SIZE / (8 * tensor)) * 8 * tensor
    if args.nla_lora_rank and args.nla_lora_rank > args.hidden_size // 2:
        args.nla_lora_rank, args.nla_lora_alpha = args.hidden_size // 2, None
    args.hidden_dropout = args.attention_dropout = 0.0
    # These losses depend on which tokens share a rank, so no layout equals another with them.
    vars(args).update(STEADY_ROUTING, moe_router_load_balancing_type="none", moe_z_loss_coeff=None)


def make_samples(args: Namespace) -> list[Sample]:
    """Return one global batch of unequal samples, with runs of sites and with none."""
    random, length = np.random.default_rng(0), args.seq_length
    shard = length // (2 * args.context_parallel_size * args.tensor_model_parallel_size)
    samples, shared = [], length // 8
    for index in range(args.global_batch_size):
        size = length if index == 0 else int(random.integers(length // 4, length))
        prompt = size - 2 if index == 0 else int(random.integers(size // 2, size))
        # The first sample has a site on both sides of each edge between shards. Packing moves
        # the edges, so in the others every second position, on average, is one.
        position = np.arange(prompt)
        is_site = (position + 1) % shard < 2 if index == 0 else random.random(prompt) < 0.5
        tokens = random.integers(VOCAB_SIZE, size=size)
        vectors = random.standard_normal((prompt, args.hidden_size), dtype=np.float32)
        if index == 0:
            start = (tokens[:shared].copy(), is_site[:shared], vectors[:shared])
        # All start alike, and so share a prompt, unless their vectors say otherwise.
        tokens[:shared], is_site[:shared] = start[:2]
        if index % 3 < 2:
            vectors[:shared] = start[2]
        sites = [] if index == 1 else position[is_site].tolist()
        tokens[sites] = MARKER
        samples.append(Sample(tokens.tolist(), prompt, sites, vectors[sites]))
    return samples


def fill_weights(chunks: Sequence[Model], precision: torch.dtype) -> None:
    """Give each parameter values that depend on its name alone, and that `precision` holds."""
    config = chunks[0].config
    # Each block magnifies rounding errors, so in a deep model each block adds less.
    block_gain = min(1.0, SHALLOW / config.num_layers)
    # So does sharp attention. Gemma 4 leaves it to the queries' gain to scale the scores.
    is_unscaled = any(getattr(part, "softmax_scale", None) == 1 for part in chunks[0].modules())
    for piece in pieces(chunks):
        random = torch.Generator().manual_seed(zlib.crc32(piece.name.encode()))
        whole = torch.randn(piece.shape, generator=random)
        if whole.ndim > 1:
            whole *= piece.shape[-1] ** -0.5
        else:
            is_gain = piece.name.endswith("weight") and not config.layernorm_zero_centered_gamma
            whole = 0.1 * whole + _CENTRES.get(piece.name.rpartition(".")[2], is_gain)
        if "linear_proj" in piece.name or "linear_fc2" in piece.name:
            whole *= block_gain
        if piece.name.endswith(_AFTER_A_NORM):
            whole *= 0.25 * block_gain
        if piece.name.endswith("conv1d"):  # so that queries and keys are seldom orthogonal
            whole *= 4
        if is_unscaled and "q_layernorm" in piece.name:
            whole *= piece.shape[-1] ** -0.5
        if piece.name.startswith(ADAPTERS) and piece.name.endswith(".b"):
            whole *= 0.1  # as after training, they change a layer by less than its own size
        piece.data.copy_(whole[piece.where].to(precision))
