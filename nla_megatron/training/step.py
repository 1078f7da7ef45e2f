"""The built-in forward step: packed samples, and the head only where there is loss."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron.core.utils import unwrap_model
from megatron.training.training import update_seqlen_stats_from_cu_seqlens
from torch import Tensor

from nla_megatron.formats.sidecar import Sidecar
from nla_megatron.injection.plan import rescale
from nla_megatron.models.head import head_at
from nla_megatron.models.injector import Injector
from nla_megatron.training.dataset import Batch
from nla_megatron.training.micro_batch import MicroBatch

Loss = tuple[Tensor, Tensor, dict[str, Tensor]]
"""Megatron's triple: a sum, the count to divide it by, and what to log."""


@dataclass(frozen=True)
class ForwardStep:
    sidecar: Sidecar
    reduce: Callable[[Tensor, Tensor], Loss]
    """Megatron's sum of losses under a mask, with its checks for NaNs and spikes."""
    packed: bool

    def __call__(self, data_iterator: Iterator[Batch], model: Any) -> tuple[Tensor, Any]:
        chunk = unwrap_model(model)
        cp_rank = chunk.pg_collection.cp.rank()
        batch = MicroBatch.of(next(data_iterator), chunk.config, cp_rank, packed=self.packed)
        if batch.packing and chunk.training:  # for Megatron's count of FLOPs
            update_seqlen_stats_from_cu_seqlens(batch.packing.cu_seqlens_q)

        reduce: Callable[[Tensor, Tensor], Loss]
        if self.sidecar.role == "ar":
            injecting: Any = contextlib.nullcontext()
            losses, reduce = self._squared_errors, self._reduce_with_fve
        else:
            injecting = Injector.of(model).applying(batch.plan)
            losses, reduce = self._cross_entropies, self.reduce
        with injecting:
            output = model(
                batch.tokens,
                batch.positions,
                None,
                packed_seq_params=batch.packing,
                output_processor=partial(losses, batch, chunk),
            )
        return output, partial(reduce, batch.loss_mask)

    def _cross_entropies(
        self, batch: MicroBatch, chunk: Any, hidden_states: Tensor, **unused: Any
    ) -> Tensor:
        logits = head_at(chunk, hidden_states, batch.loss_rows, gather=False)
        return chunk.compute_language_model_loss(batch.labels[None], logits)

    def _squared_errors(
        self, batch: MicroBatch, chunk: Any, hidden_states: Tensor, **unused: Any
    ) -> Tensor:
        predicted = head_at(chunk, hidden_states, batch.loss_rows, gather=True)[:, 0].float()
        targets = batch.plan.vectors[batch.loss_samples]
        return (rescale(predicted, self.sidecar.mse_scale) - targets).square().mean(-1)

    def _reduce_with_fve(self, loss_mask: Tensor, errors: Tensor) -> Loss:
        loss, count, report = self.reduce(loss_mask, errors)
        (mse,) = report.values()
        assert self.sidecar.fve_baseline
        fve = mse.clone()
        fve[0] = mse[1] - mse[0] / self.sidecar.fve_baseline
        return loss, count, {"mse": mse, "fve": fve}
