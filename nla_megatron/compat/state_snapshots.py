"""A bound on the recurrent states that one step offers to the prefix cache.

Megatron sets one aside for each block of a step's tokens. At Qwen3.6-27B's shape that is 73 GiB.
"""

from functools import partial
from typing import Any

from megatron.core.inference.contexts import DynamicInferenceContext
from megatron.core.inference.contexts.attention_context.mamba_metadata import (
    PrefixCachedMambaMetadata,
)

from nla_megatron.compat.patching import override
from nla_megatron.compat.types import Config, Context, EngineRequest

SNAPSHOTS = 4
"""One prompt asks for three at most. Prompts that start alike ask for the same."""


def frugal_context(config: Config, settings: Any) -> Context:
    """In it, a step's later prompts leave no state in the cache, once the room for them is taken.

    It cannot be a subclass: Megatron's CUDA graphs take only arguments of types that they know.
    """
    context = DynamicInferenceContext.__new__(DynamicInferenceContext)
    override(context, _allocate_mamba_states=partial(_allocate_states, context))
    context.__init__(config, settings)
    return context


def _allocate_states(context: Context) -> None:
    room = min(SNAPSHOTS, context.max_mamba_intermediate_states_per_step)
    override(context, max_mamba_intermediate_states_per_step=room)
    DynamicInferenceContext._allocate_mamba_states(context)
    metadata = context.mamba_metadata

    def stage(context: Context, request: EngineRequest, row: int, *others: Any) -> None:
        type(metadata).compute_and_store_offsets(metadata, context, request, row, *others)
        counts = metadata._intermediate_counts_cpu
        if (excess := int(counts.sum()) - room) > 0:
            counts[row] = max(int(counts[row]) - excess, 0)

    if isinstance(metadata, PrefixCachedMambaMetadata):
        override(metadata, compute_and_store_offsets=stage)
