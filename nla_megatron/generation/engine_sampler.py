"""The Triton sampler as a back end of Megatron's inference engines."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.inference.sampling import Sampling
from torch import Tensor

from nla_megatron.compat.engine_seams import set_dynamic_sampler, set_static_sampler
from nla_megatron.sampling import processed_log_probs, sample, sample_requests


def use_triton_sampler(engine: Any) -> None:
    """Make a Megatron inference engine, dynamic or static, draw its tokens with `sample`.

    Call it on every rank, at any time after the engine is built. Top-k and top-p may then be used
    together, and ids past the tokenizer's vocabulary are never drawn.
    """
    if not hasattr(engine, "controller"):
        raise TypeError(f"expected a Megatron inference engine, got {type(engine).__name__}")
    set_sampler(engine.controller)


def set_sampler(controller: Any, group: dist.ProcessGroup | None = None) -> None:
    """With `group`, the controller's logits are this rank's shard of the vocabulary."""
    vocab_size = vocab_size_of(controller, shards=1 if group is None else group.size())
    generator = controller.sampling_rng

    def draw(logits: Tensor, params: Any) -> Tensor:
        filters = {name: getattr(params, name) for name in ("temperature", "top_k", "top_p")}
        return sample(logits, **filters, generator=generator, vocab_size=vocab_size)

    set_static_sampler(controller, draw)
    if controller.inference_wrapped_model.inference_context.is_dynamic_batching():
        set_dynamic_sampler(controller, TritonSampling(generator, vocab_size, group))


def vocab_size_of(controller: Any, *, shards: int = 1) -> int:
    """Return the number of real tokens. The controller's own count includes the padding."""
    padded = controller.vocab_size * shards
    return min(padded, getattr(controller.tokenizer, "vocab_size", None) or padded)


class TritonSampling(Sampling):
    """Reads each request's parameters where the engine keeps them on the GPU, so never waits."""

    def __init__(
        self, generator: torch.Generator, vocab_size: int, group: dist.ProcessGroup | None = None
    ) -> None:
        self._generator, self._vocab_size, self._group = generator, vocab_size, group

    def sample_kernel(
        self,
        logits: Tensor,
        n: int,
        context: Any,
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
        return sample_requests(
            logits[:n] if gather_indices is None else logits,
            **settings,
            rows=None if gather_indices is None else gather_indices[:n],
            requests=token_to_request_index,
            generator=self._generator,
            vocab_size=self._vocab_size,
            group=self._group,
            out=output,
        )

    def log_probs_kernel(
        self, logits: Tensor, context: Any, *, token_to_request_index: Tensor | None = None
    ) -> Tensor:
        count = len(logits) if token_to_request_index is None else context.max_requests
        return processed_log_probs(
            logits,
            **_filters(context, count),
            requests=token_to_request_index,
            vocab_size=self._vocab_size,
        )


def _filters(context: Any, count: int) -> dict[str, Any]:
    names = ("temperature", "top_k", "top_p")
    return {name: getattr(context.gpu_view, name)[:count] for name in names}
