"""The sampler in plain torch, by sorting: for CPU tensors, and for log-probabilities anywhere."""

import torch
from torch import Tensor

from nla_megatron.sampling.batch import Batch, Parameter


def draw(batch: Batch, generator: torch.Generator | None) -> Tensor:
    """Return one token for each row of `batch`."""
    cumulative = kept_log_weights(batch).exp().cumsum(-1)
    # A target in (0, total] is first reached at a token that has weight.
    share = (high_bits(split_mix(streams(batch, generator), 0), 53) + 1).double() / 2**53
    return torch.searchsorted(cumulative, share * cumulative[:, -1:])[:, 0]


def kept_log_weights(batch: Batch) -> Tensor:
    """Return fp64 `[size, vocab_size]` log-weights: 0 at the top token, -inf if filtered out."""
    scores = select_rows(batch)[:, : batch.vocab_size].float()
    temperature, top_k, top_p = (
        per_row(batch, value) for value in (batch.temperature, batch.top_k, batch.top_p)
    )
    scores = scores.nan_to_num(-torch.inf, torch.inf, -torch.inf)
    greedy = ~(temperature > 0) | (top_k == 1)
    if scores.is_cpu and not batch.from_probs:  # a GPU would have to be waited for
        is_filtered = (top_k > 0) | ((top_p > 0) & (top_p < 1))
        if (greedy | ~is_filtered).all():
            return unfiltered_log_weights(scores, temperature, greedy)
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    ranked = ranked.double()
    if batch.from_probs:
        ranked = ranked.clamp(min=0)
        greedy = top_p <= 0
        log_weights = (ranked / ranked[:, :1]).log()
        weights, budget = ranked, top_p
    else:
        log_weights = (ranked - ranked[:, :1]) / temperature
        last = torch.where(top_k > 0, top_k, batch.vocab_size).clamp(max=batch.vocab_size) - 1
        cut = (ranked < ranked.gather(-1, last)) | (ranked == -torch.inf)
        log_weights = log_weights.masked_fill(cut, -torch.inf)
        weights = log_weights.exp()
        budget = top_p * weights.sum(-1, keepdim=True)
    ahead = weights.cumsum(-1) - weights
    greedy = greedy | ranked[:, :1].isinf()
    dropped = greedy | log_weights.isnan() | ((top_p > 0) & (top_p < 1) & (ahead > budget))
    log_weights = log_weights.masked_fill(dropped, -torch.inf)
    log_weights[:, 0] = 0
    return torch.empty_like(log_weights).scatter_(-1, order, log_weights)


def unfiltered_log_weights(scores: Tensor, temperature: Tensor, greedy: Tensor) -> Tensor:
    """The same without the sort, which on CPU can cost a quarter of a small model's step."""
    top, first = scores.max(-1, keepdim=True)
    log_weights = (scores.double() - top) / temperature
    log_weights.masked_fill_(greedy | top.isinf() | log_weights.isnan(), -torch.inf)
    return log_weights.scatter_(-1, first, 0.0)


def select_rows(batch: Batch) -> Tensor:
    scores = batch.scores.detach()
    return scores if batch.rows is None else scores[batch.rows.clamp(0, len(scores) - 1)]


def per_row(batch: Batch, value: Parameter) -> Tensor:
    """Return a parameter as a column `[size, 1]`."""
    if not isinstance(value, Tensor):
        dtype = torch.float32 if isinstance(value, float) else torch.int64
        return torch.full((batch.size, 1), value, dtype=dtype, device=batch.scores.device)
    if batch.requests is not None:
        value = value[batch.requests.clamp(0, batch.request_count - 1)]
    return value[:, None]


def streams(batch: Batch, generator: torch.Generator | None) -> Tensor:
    """Return each draw's 64 random bits `[size, 1]`: from its seed, or else from the generator."""
    device = batch.scores.device
    shared = split_mix(entropy(generator, device), torch.arange(batch.size, device=device)[:, None])
    if batch.seeds is None or batch.positions is None:
        return shared
    seeds, positions = per_row(batch, batch.seeds).long(), per_row(batch, batch.positions).long()
    return torch.where(seeds >= 0, split_mix(split_mix(seeds, 0), positions), shared)


def entropy(generator: torch.Generator | None, device: torch.device) -> Tensor:
    """Return the one int64 that a call takes from its generator."""
    return torch.empty(1, dtype=torch.int64, device=device).random_(generator=generator)


def split_mix(state: Tensor, index: Tensor | int) -> Tensor:
    """As the kernels' `split_mix`, in int64 that wraps around."""
    bits = state + (index + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ high_bits(bits, 34)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ high_bits(bits, 37)) * (0x94D049BB133111EB - 2**64)
    return bits ^ high_bits(bits, 33)


def high_bits(bits: Tensor, count: int) -> Tensor:
    return (bits >> (64 - count)) & (2**count - 1)
