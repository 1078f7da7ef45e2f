"""The sampler's entry points: check the arguments, then choose the code for the device."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.sampling import pipeline, sharded, twin
from nla_megatron.sampling.batch import (
    Batch,
    Parameter,
    check_scores,
    checked_vocab_size,
    indices,
    real,
    whole,
)

_LOG_PROB_ELEMENTS = 2**24
"""Rows are sorted this many logits at a time, so that a long prompt does not exhaust memory."""


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    generator: torch.Generator | None = None,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Draw one token from each row of `logits`, exactly, and return them as int64 `[B]`.

    Tokens are ordered by logit, the lower id first among equals. Each of `temperature`, `top_k`
    and `top_p` is a number or a `[B]` tensor.

    Args:
        logits: `[B, V]` in fp32, bf16 or fp16, with any strides. NaN counts as -inf. A row
            with no mass gives token 0, and one with +inf the first such token.
        temperature: Divides the logits. 0 is argmax.
        top_k: Keeps the `top_k` largest logits and any that tie with the last. 0 is off, and 1 is
            argmax.
        top_p: Of what top-k left, keeps each token whose preceding mass is at most `top_p`. Any
            value outside (0, 1) is off.
        generator: The source of randomness, on the logits' device. Defaults to torch's own.
        vocab_size: Ids from here up are padding and are never drawn.
        group: The ranks that hold equal contiguous shards of the vocabulary, in rank order. Ids
            and `vocab_size` are then global, and every rank gets the same tokens.

    Raises:
        ValueError: A shape, dtype or device is wrong, or a number is negative.
    """
    return _draw(
        _from_logits(logits, temperature, top_k, top_p, vocab_size, group), generator, group
    )


def top_p_sampling_from_probs(
    probs: Tensor, top_p: float | Tensor, *, generator: torch.Generator | None = None
) -> Tensor:
    """Draw one token from the nucleus of each row of `probs` `[B, V]`; return int64 `[B]`.

    A token is kept if the mass ahead of it is at most `top_p` (a number or `[B]`). The rows are
    not renormalised first. `top_p <= 0` is argmax, as is a row with no mass; `top_p >= 1` or NaN
    keeps every token. Entries that are negative or NaN count as 0.
    """
    check_scores("probs", probs)
    size, width = probs.shape
    top_p = real("top_p", top_p, size, probs.device)
    return _draw(Batch(probs, True, size, width, 1.0, 0, top_p), generator)


def sample_requests(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    rows: Tensor | None = None,
    requests: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    generator: torch.Generator | None = None,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`sample` for an inference engine, which keeps its parameters by request. Private.

    It makes `n` draws: `len(rows)`, or one for each row of `logits`. Vectors that are on another
    device are copied over. Indices out of range are clamped, as checking them would wait for the
    GPU. Pass `top_k=0`, not a tensor of zeros, when no request uses it: that saves a kernel.

    Args:
        rows: `[n]`. Draw `i` is from `logits[rows[i]]`, which is read in place.
        requests: `[n]`. Draw `i` takes entry `requests[i]` of each parameter, of `seeds` and of
            `positions`. Without it they all are `[n]`.
        seeds: A request whose seed is 0 or more takes its randomness from that seed and its entry
            of `positions` alone, whatever else is in the batch. The others use `generator`.
        positions: Where in its sequence each request's token goes. Required with `seeds`.
        out: int64 `[n]`, written and returned.
    """
    batch = _from_logits(
        logits, temperature, top_k, top_p, vocab_size, group, rows, requests, seeds, positions
    )
    wanted = (torch.int64, (batch.size,), logits.device)
    if out is not None and (out.dtype, out.shape, out.device) != wanted:
        raise ValueError(
            f"out must be int64 [{batch.size}] on {logits.device}, "
            f"got {out.dtype} {list(out.shape)} on {out.device}"
        )
    return _draw(batch, generator, group, out)


def processed_log_probs(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    requests: Tensor | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """Return the log of the distribution that `sample_requests` draws from. Private.

    The result is fp32 in the shape of `logits`, and -inf for filtered and padding tokens.
    """
    batch = _from_logits(logits, temperature, top_k, top_p, vocab_size, None, None, requests)
    result = torch.empty(logits.shape, dtype=torch.float32, device=logits.device)
    padding = (0, logits.shape[1] - batch.vocab_size)
    step = max(1, _LOG_PROB_ELEMENTS // batch.vocab_size)
    for start in range(0, batch.size, step):
        rows = torch.arange(start, min(start + step, batch.size), device=logits.device)
        owners = rows if batch.requests is None else batch.requests[rows]
        part = batch._replace(size=len(rows), rows=rows, requests=owners)
        log_probs = twin.kept_log_weights(part).log_softmax(-1)
        result[start : start + step] = F.pad(log_probs, padding, value=-torch.inf)
    return result


def _from_logits(
    logits: Tensor,
    temperature: Parameter,
    top_k: int | Tensor,
    top_p: Parameter,
    vocab_size: int | None,
    group: dist.ProcessGroup | None,
    rows: Tensor | None = None,
    requests: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
) -> Batch:
    check_scores("logits", logits)
    size, width = logits.shape
    device = logits.device
    if rows is not None:
        rows = indices("rows", rows, None, device)
        if size == 0 and len(rows):
            raise ValueError("rows selects from logits that have no rows")
        size = len(rows)
    length: int | None = size
    if requests is not None:
        requests, length = indices("requests", requests, size, device), None
    if (seeds is None) != (positions is None):
        raise ValueError("seeds and positions must be given together")
    if seeds is not None and positions is not None:
        seeds = indices("seeds", seeds, length, device)
        positions = indices("positions", positions, length, device)
    temperature = real("temperature", temperature, length, device)
    top_k = whole("top_k", top_k, length, device)
    top_p = real("top_p", top_p, length, device)
    if type(temperature) is float and not temperature >= 0:
        raise ValueError(f"temperature must be 0 or more, got {temperature}")
    if type(top_k) is int and top_k < 0:
        raise ValueError(f"top_k must be 0 (off) or more, got {top_k}")
    vocab_size = checked_vocab_size(vocab_size, width * (1 if group is None else group.size()))
    if type(top_k) is int and top_k >= vocab_size:
        top_k = 0
    batch = Batch(
        logits, False, size, vocab_size, temperature, top_k, top_p, rows, requests, seeds, positions
    )
    if requests is not None and size and not batch.request_count:
        raise ValueError("requests selects from parameters that have no entries")
    return batch


def _draw(
    batch: Batch,
    generator: torch.Generator | None,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    scores = batch.scores
    on_gpu = scores.is_cuda
    if generator is not None and generator.device.type != (
        "cuda" if on_gpu else scores.device.type
    ):
        raise ValueError(
            f"the generator is on {generator.device}, but the rows are on {scores.device}"
        )
    if batch.size == 0:
        tokens = scores.new_empty(0, dtype=torch.int64)
    elif on_gpu and scores.get_device() != torch.cuda.current_device():
        with torch.cuda.device(scores.device):
            return _draw(batch, generator, group, out)
    elif group is not None and group.size() > 1:
        tokens = sharded.draw(batch, generator, group)
    elif on_gpu and batch.vocab_size <= pipeline.MAX_VOCAB_SIZE:
        direct = out is not None and out.is_contiguous()
        tokens = pipeline.draw(batch, generator, out if direct else None)
    else:
        tokens = twin.draw(batch, generator)
    return tokens if out is None or out is tokens else out.copy_(tokens)
