"""Room in an engine for blocks that keep one state for each request, and no keys and values."""

import math

import torch
import torch.distributed as dist
from megatron.core.inference.config import MambaInferenceStateConfig
from megatron.core.models.hybrid.hybrid_layer_allocation import Symbols

from nla_megatron.compat.devices import device
from nla_megatron.compat.state_snapshots import SNAPSHOTS
from nla_megatron.compat.types import Model
from nla_megatron.models.delta_net import GatedDeltaNet, state_shapes

PREFIX_STATES = 8 + SNAPSHOTS
"""For the prefix cache, and on their way to it. One serves all prompts that start as its did."""

FULL_BATCH = 256
"""With fewer requests, a decoding step spends most of its time reading the weights."""


def state_config(model: Model, block_size: int) -> MambaInferenceStateConfig:
    kinds = [
        Symbols.GDN if isinstance(block.self_attention, GatedDeltaNet) else Symbols.ATTENTION
        for block in model.decoder.layers
    ]
    # Megatron wants both kinds on each pipeline stage. One that no block uses only takes room.
    kinds += sorted({Symbols.GDN, Symbols.ATTENTION} - set(kinds))
    dtypes = model.config.params_dtype, torch.float32
    shapes = state_shapes(model.config)
    return MambaInferenceStateConfig(kinds, *shapes, *dtypes, mamba_chunk_size=block_size)


def state_gb(states: MambaInferenceStateConfig) -> float:
    """Return what one request's states take, on the rank where they take most."""
    recent = math.prod(states.conv_states_shape) * states.conv_states_dtype.itemsize
    memory = math.prod(states.ssm_states_shape) * states.ssm_states_dtype.itemsize
    blocks = states.layer_type_list.count(Symbols.GDN)
    dist.all_reduce(
        size := torch.tensor(blocks * (recent + memory), device=device()), dist.ReduceOp.MAX
    )
    return size.item() / 2**30
