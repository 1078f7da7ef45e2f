"""A bound on the recurrent states that one step offers to the prefix cache.

Megatron sets one aside for each block of a step's tokens. At Qwen3.6-27B's shape that is 73 GiB.
"""

from typing import Any

from megatron.core.inference.contexts import DynamicInferenceContext
from megatron.core.inference.contexts.attention_context.mamba_metadata import (
    PrefixCachedMambaMetadata,
)

from nla_megatron.compat.patching import override, require
from nla_megatron.compat.types import Context, EngineRequest

SNAPSHOTS = 4
"""One prompt asks for three at most. Prompts that start alike ask for the same."""

require(DynamicInferenceContext, "_allocate_mamba_states")


class FrugalContext(DynamicInferenceContext):
    """A step's later prompts leave no state in the cache, once the room for them is taken."""

    def _allocate_mamba_states(self) -> None:
        room = min(SNAPSHOTS, self.max_mamba_intermediate_states_per_step)
        override(self, max_mamba_intermediate_states_per_step=room)
        super()._allocate_mamba_states()
        metadata = self.mamba_metadata

        def stage(context: Context, request: EngineRequest, row: int, *others: Any) -> None:
            type(metadata).compute_and_store_offsets(metadata, context, request, row, *others)
            counts = metadata._intermediate_counts_cpu
            if (excess := int(counts.sum()) - room) > 0:
                counts[row] = max(int(counts[row]) - excess, 0)

        if isinstance(metadata, PrefixCachedMambaMetadata):
            override(metadata, compute_and_store_offsets=stage)
