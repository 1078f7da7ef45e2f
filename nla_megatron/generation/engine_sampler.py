"""The Triton sampler as a back end of Megatron's inference engines."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.inference.engines import AbstractEngine
from megatron.core.inference.sampling import Sampling
from torch import Tensor

from nla_megatron.compat.engine_seams import (
    dynamic_sampler,
    set_dynamic_sampler,
    set_static_sampler,
)
from nla_megatron.compat.types import Context, Controller, SamplingParams
from nla_megatron.generation.supervisor import Supervisor
from nla_megatron.sampling import processed_log_probs, sample, sample_requests


def use_triton_sampler(engine: AbstractEngine) -> None:
    """Make a Megatron inference engine, dynamic or static, draw its tokens with `sample`.

    Call it on every rank, at any time after the engine is built. Top-k and top-p may then be used
    together, and ids past the tokenizer's vocabulary are never drawn.
    """
    if not hasattr(engine, "controller"):
        raise TypeError(f"expected a Megatron inference engine, got {type(engine).__name__}")
    if not isinstance(dynamic_sampler(engine.controller), TritonSampling):
        set_sampler(engine.controller)


def set_sampler(
    controller: Controller,
    group: dist.ProcessGroup | None = None,
    supervisor: Supervisor | None = None,
) -> None:
    """With `group`, the controller's logits are this rank's shard of the vocabulary."""
    vocab_size = vocab_size_of(controller, shards=1 if group is None else group.size())
    generator = controller.sampling_rng

    def draw(logits: Tensor, params: SamplingParams) -> Tensor:
        filters = {name: getattr(params, name) for name in ("temperature", "top_k", "top_p")}
        return sample(logits, **filters, generator=generator, vocab_size=vocab_size)

    set_static_sampler(controller, draw)
    if controller.inference_wrapped_model.inference_context.is_dynamic_batching():
        set_dynamic_sampler(controller, TritonSampling(generator, vocab_size, group, supervisor))


def vocab_size_of(controller: Controller, *, shards: int = 1) -> int:
    """Return the number of real tokens. The controller's own count includes the padding."""
    padded = controller.vocab_size * shards
    return min(padded, getattr(controller.tokenizer, "vocab_size", None) or padded)


class TritonSampling(Sampling):
    """Reads each request's parameters where the engine keeps them on the GPU, so never waits."""

    def __init__(
        self,
        generator: torch.Generator,
        vocab_size: int,
        group: dist.ProcessGroup | None = None,
        supervisor: Supervisor | None = None,
    ) -> None:
        self._generator, self._vocab_size, self._group = generator, vocab_size, group
        self._supervisor = supervisor

    def sample_kernel(
        self,
        logits: Tensor,
        n: int,
        context: Context,
        *,
        no_top_k: bool,
        gather_indices: Tensor | None = None,
        token_to_request_index: Tensor | None = None,
        output: Tensor | None = None,
        sequence_lengths: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        count = n if token_to_request_index is None else context.get_active_request_count()
        settings = _filters(context, count)
        if no_top_k:
            settings["top_k"] = 0  # takes a smaller kernel than a tensor of zeros
        seeds = context.active_request_metadata.get("seed")
        if seeds is not None and (seeds[:count] >= 0).any():
            if sequence_lengths is None:
                sequence_lengths = context.get_active_sequence_lengths()
            settings |= {"seeds": seeds[:count], "positions": sequence_lengths[:count]}
        settings.update(generator=self._generator, vocab_size=self._vocab_size, group=self._group)
        logits, rows = (
            (logits[:n], None) if gather_indices is None else (logits, gather_indices[:n])
        )
        tokens = sample_requests(
            logits, **settings, rows=rows, requests=token_to_request_index, out=output
        )
        if self._supervisor:
            if shifts := self._supervisor.shifts():
                # On a copy: log-probabilities stay the model's own, and other rows stay as drawn.
                requests = torch.tensor(list(shifts), device=logits.device)
                chosen = logits[requests if rows is None else rows[requests]]
                shifted = self._shifted(chosen.float(), list(shifts.values()))
                tokens[requests] = sample_requests(shifted, **settings, requests=requests)
            self._supervisor.note(self._logits_of(tokens, logits, rows))
        return tokens

    def log_probs_kernel(
        self, logits: Tensor, context: Context, *, token_to_request_index: Tensor | None = None
    ) -> Tensor:
        count = len(logits) if token_to_request_index is None else context.max_requests
        return processed_log_probs(
            logits,
            **_filters(context, count),
            requests=token_to_request_index,
            vocab_size=self._vocab_size,
        )

    def _shifted(self, logits: Tensor, shifts: list[dict[int, float]]) -> Tensor:
        width = logits.shape[1]
        first = self._group.rank() * width if self._group else 0
        added = {
            row * width + token - first: amount
            for row, shift in enumerate(shifts)
            for token, amount in shift.items()
            if first <= token < first + width
        }
        places = torch.tensor(list(added), dtype=torch.long, device=logits.device)
        return logits.put_(places, logits.new_tensor(list(added.values())), accumulate=True)

    def _logits_of(self, tokens: Tensor, logits: Tensor, rows: Tensor | None) -> Tensor:
        """From shards this is a sum, which is not finite on any rank if the token's own is not."""
        if self._group:
            tokens = tokens % logits.shape[1]
        found = logits.gather(1, tokens[:, None])[:, 0] if rows is None else logits[rows, tokens]
        if self._group:
            dist.all_reduce(found := found.float(), group=self._group)
        return found


def _filters(context: Context, count: int) -> dict[str, Any]:
    names = ("temperature", "top_k", "top_p")
    return {name: getattr(context.gpu_view, name)[:count] for name in names}
