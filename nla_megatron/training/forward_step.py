"""The forward step of `train` and `Learner`: one micro-batch, under any objective."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.utils import unwrap_model
from megatron.training.losses import language_model_loss
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.models.injector import injecting
from nla_megatron.models.packing import obstacle, rotating
from nla_megatron.training.micro_batch import MicroBatch
from nla_megatron.training.objectives import Objective, Outputs
from nla_megatron.training.sample_stream import Batch

Loss = tuple[Tensor, Tensor, dict[str, Tensor]]
"""Megatron's triple: a sum, the count to divide it by, and each figure's sum and count."""


@dataclass(frozen=True)
class ForwardStep:
    objective: Objective
    packed: bool = True
    reduce: Callable[[Tensor, Tensor], Loss] = language_model_loss
    """Megatron's sum of losses under a mask, which in a run also checks for NaNs and spikes."""
    count_tokens: Callable[[Tensor], None] | None = None
    """Is shown the bounds of each packed micro-batch that is trained on."""
    shares_prompts: bool = True
    """Wherever that is exact."""

    def __call__(self, data_iterator: Iterator[Batch], model: Model) -> tuple[Tensor, Any]:
        chunk = unwrap_model(model)
        cp_rank = chunk.pg_collection.cp.rank()
        how = {"packed": self.packed, "shares": self.shares_prompts and not obstacle(chunk)}
        batch = MicroBatch.of(next(data_iterator), chunk.config, cp_rank, **how)
        if self.count_tokens and batch.packing and chunk.training:
            self.count_tokens(getattr(batch.packing, "query_bounds", batch.packing.cu_seqlens_q))
        sums: dict[str, Tensor] = {}

        def losses(hidden_states: Tensor, **unused: Any) -> Tensor:
            figures = self.objective(Outputs(chunk, batch, hidden_states))
            sums.update({name: (x.detach() * batch.loss_mask).sum() for name, x in figures.items()})
            return next(iter(figures.values()))

        def loss(losses: Tensor) -> Loss:
            total, count, _ = self.reduce(batch.loss_mask, losses)
            return total, count, {name: torch.stack([x, count]) for name, x in sums.items()}

        # A reconstructor's vectors are its targets.
        plan = batch.plan if batch.has_sites else None
        with injecting(chunk, plan), rotating(chunk, batch.packing, batch.positions):
            output = model(
                batch.tokens,
                batch.positions,
                None,
                packed_seq_params=batch.packing,
                output_processor=losses,
            )
        return output, loss
