"""The sampler in plain torch, by sorting: for CPU tensors, and for log-probabilities anywhere."""

import torch
from torch import Tensor

from nla_megatron.sampling.batch import Batch, Parameter


def draw(batch: Batch, generator: torch.Generator | None) -> Tensor:
    """Return one token for each row of `batch`."""
    cumulative = kept_log_weights(batch, torch.float64).exp().cumsum(-1)
    # A target in (0, total] is first reached at a token that has weight.
    target = (1 - uniforms(batch, generator)) * cumulative[:, -1]
    return torch.searchsorted(cumulative, target[:, None])[:, 0]


def kept_log_weights(batch: Batch, dtype: torch.dtype) -> Tensor:
    """Return `[size, vocab_size]` log-weights, 0 at the top token and -inf where filtered out."""
    scores = select_rows(batch)[:, : batch.vocab_size].to(dtype)
    temperature, top_k, top_p = (
        per_row(batch, value) for value in (batch.temperature, batch.top_k, batch.top_p)
    )
    scores = scores.nan_to_num(0 if batch.from_probs else -torch.inf, torch.inf, -torch.inf)
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    if batch.from_probs:
        ranked = ranked.clamp(0, torch.finfo(torch.float32).max)
        greedy = top_p <= 0
        log_weights = (ranked / ranked[:, :1]).log()
        weights, budget = ranked, top_p
    else:
        greedy = ~(temperature > 0) | (top_k == 1)
        log_weights = (ranked - ranked[:, :1]) / temperature
        log_weights = log_weights.masked_fill(ranked == ranked[:, :1], 0)
        last = torch.where(top_k > 0, top_k, batch.vocab_size).clamp(max=batch.vocab_size) - 1
        cut = (ranked < ranked.gather(-1, last)) | (ranked == -torch.inf)
        log_weights = log_weights.masked_fill(cut, -torch.inf)
        weights = log_weights.exp()
        budget = top_p * weights.sum(-1, keepdim=True)
    ahead = weights.cumsum(-1) - weights
    dropped = greedy | log_weights.isnan() | ((top_p > 0) & (top_p < 1) & (ahead > budget))
    log_weights = log_weights.masked_fill(dropped, -torch.inf)
    log_weights[:, 0] = 0
    return torch.empty_like(log_weights).scatter_(-1, order, log_weights)


def select_rows(batch: Batch) -> Tensor:
    scores = batch.scores.detach()
    return scores if batch.rows is None else scores[batch.rows.clamp(0, len(scores) - 1)]


def per_row(batch: Batch, value: Parameter) -> Tensor:
    """Return a parameter as a column `[size, 1]`."""
    if not isinstance(value, Tensor):
        dtype = torch.float32 if isinstance(value, float) else torch.int64
        return torch.full((batch.size, 1), value, dtype=dtype, device=batch.scores.device)
    if batch.requests is not None:
        value = value[batch.requests.clamp(0, len(value) - 1)]
    return value[:, None]


def uniforms(batch: Batch, generator: torch.Generator | None) -> Tensor:
    """Return `[size]` float64 in [0, 1): the generator's, or a hash of seed and position."""
    device = batch.scores.device
    drawn = torch.rand(batch.size, dtype=torch.float64, generator=generator, device=device)
    if batch.seeds is None or batch.positions is None:
        return drawn
    seeds = per_row(batch, batch.seeds)[:, 0].long()
    bits = _mix(_mix(seeds) + per_row(batch, batch.positions)[:, 0])
    return torch.where(seeds >= 0, _shift(bits, 11).double() / 2**53, drawn)


def _mix(bits: Tensor) -> Tensor:
    """SplitMix64's output function, on int64 that wraps around."""
    bits = bits + (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ _shift(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shift(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ _shift(bits, 31)


def _shift(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (64 - by)) - 1)
