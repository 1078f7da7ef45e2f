"""The gated delta rule and its short convolution, on rows laid end to end, in plain torch.

Each head keeps a matrix S. A token fades it, corrects what it holds for its key, and reads it:

    S ← decay · S,    S ← S + key ⊗ strength · (value − Sᵀ key),    output = Sᵀ query

Shapes: t tokens of all rows, r rows, n chunks, c tokens of a chunk, h heads, k and v their widths,
and g groups of heads that share a query and a key.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


class State(NamedTuple):
    """All that some rows remember of their past."""

    recent: Tensor
    """`[r, w - 1, channels]`: the last inputs of the convolution."""
    memory: Tensor
    """`[r, h, k, v]`."""


class Projected(NamedTuple):
    """The parts of a block's input projection that its state depends on."""

    inputs: Tensor
    """`[t, g, 2 k + h / g * v]`: a query, a key and values, before the convolution."""
    strength: Tensor
    """`[t, g, h / g]`, as is `decay`. Both are yet to be squashed."""
    decay: Tensor

    def at(self, places: Tensor) -> "Projected":
        return Projected(*(part[places] for part in self))


class Weights(NamedTuple):
    convolution: Tensor
    """`[channels, w]`."""
    log_rate: Tensor
    """`[h]`, as is `decay_bias`."""
    decay_bias: Tensor

    def gates(self, tokens: Projected) -> tuple[Tensor, Tensor]:
        """Return the log of each token's decay, and its strength. Both are `[t, h]`."""
        pace = F.softplus(tokens.decay.flatten(1).float() + self.decay_bias)
        return -self.log_rate.float().exp() * pace, tokens.strength.flatten(1).sigmoid()


def split_heads(mixed: Tensor, tokens: Projected, key_width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut the convolution's `[t, channels]` into queries and keys `[t, g, k]` and `[t, h, v]`."""
    widths = [key_width, key_width, tokens.inputs.shape[2] - 2 * key_width]
    query, key, value = mixed.unflatten(1, tokens.inputs.shape[1:]).split(widths, -1)
    return query, key, value.reshape(len(mixed), tokens.decay.shape[1:].numel(), -1)


def mix_in_torch(
    tokens: Projected,
    weights: Weights,
    key_width: int,
    lengths: Sequence[int],
    start: State | None = None,
) -> tuple[Tensor, State]:
    """Convolve, then apply the rule. Return `[t, h, v]`, and the state at each row's end."""
    recent, memory = start or (None, None)
    inputs = tokens.inputs.flatten(1)
    mixed, recent = causal_convolution(inputs, weights.convolution, lengths, recent)
    query, key, value = split_heads(F.silu(mixed), tokens, key_width)
    query, key = (_unit(x).repeat_interleave(tokens.decay.shape[2], 1) for x in (query, key))
    log_decay, strength = weights.gates(tokens)
    output, memory = delta_rule(
        query * key_width**-0.5, key, value, log_decay, strength, lengths, memory
    )
    return output, State(recent, memory)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    lengths: Sequence[int],
    states: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs `[t, h, v]`, and each row's last state `[r, h, k, v]`, in float32.

    A chunk's corrections depend on one another through a triangular system, which all chunks solve
    at once. Only the state then passes from chunk to chunk.

    Args:
        query: `[t, h, k]`, as is `key`.
        log_decay: `[t, h]`, as is `strength`.
        states: Where each row starts. Zero by default.
    """
    size = min(CHUNK, max(lengths))
    places, order, rows_in_turn = _chunked(lengths, size)
    places, order = places.to(key.device), order.to(key.device)

    def in_chunks(tokens: Tensor) -> Tensor:
        """Return `[n, h, c, ...]`. Its padding is zero, and so changes no state."""
        padded = tokens.new_zeros(sum(rows_in_turn) * size, *tokens.shape[1:], dtype=torch.float32)
        return padded.index_copy(0, places, tokens.float()).unflatten(0, (-1, size)).transpose(1, 2)

    tokens = query, key, value, log_decay[..., None], strength[..., None]
    query, key, value, log_decay, strength = map(in_chunks, tokens)
    # What is left at each token: of the chunk's first state, and of each earlier token's write.
    # The second is summed anew, since a difference of two long sums would lose its last digits.
    of_start = log_decay.cumsum(2).exp()
    of_token = log_decay.expand(-1, -1, -1, size).tril(-1).cumsum(2).exp().tril()
    # A token's correction is `own - lost @ S`, for the S with which its chunk starts.
    own, lost = torch.linalg.solve_triangular(
        strength * (key @ key.mT) * of_token,
        strength * torch.cat([value, key * of_start], dim=-1),
        upper=False,
        unitriangular=True,
    ).split([value.shape[-1], key.shape[-1]], dim=-1)
    reads = query * of_start, query @ key.mT * of_token
    to_next = key * of_token[:, :, -1:].mT, of_start[:, :, -1:]

    shape = (len(lengths), key.shape[1], key.shape[-1], value.shape[-1])
    state = key.new_zeros(shape) if states is None else states[order].float()
    outputs, ended = [], []
    turns = zip(*(part.split(rows_in_turn) for part in (own, lost, *reads, *to_next)), strict=True)
    for own, lost, reads_state, reads_chunk, writes, decay in turns:
        ended.append(state[len(own) :])
        state = state[: len(own)]
        corrections = own - lost @ state
        outputs.append(reads_state @ state + reads_chunk @ corrections)
        state = decay * state + writes.mT @ corrections
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1)[places]
    return output, torch.cat([state, *reversed(ended)])[order.argsort()]


def causal_convolution(
    tokens: Tensor, weight: Tensor, lengths: Sequence[int], past: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Mix each channel of `[t, d]` over its last w tokens, by `weight` `[d, w]`.

    Return the result, and each row's last tokens `[r, w - 1, d]`: the `past` of its next call.
    """
    reach, counts = weight.shape[1] - 1, torch.tensor(lengths)
    # Each row gets room in front of it for its past.
    own = torch.arange(len(tokens)) + (torch.repeat_interleave(counts) + 1) * reach
    ends = (counts + reach).cumsum(0)[:, None]
    last, own = (x.to(tokens.device) for x in (ends + torch.arange(-reach, 0), own))
    line = tokens.new_zeros(len(tokens) + len(counts) * reach, tokens.shape[1])
    if past is not None:
        line[last - counts.to(tokens.device)[:, None]] = past.to(line)
    line = line.index_copy(0, own, tokens)
    mixed = F.conv1d(line.T[None], weight[:, None], groups=len(weight))[0].T
    return mixed[own - reach], line[last]


def _unit(heads: Tensor) -> Tensor:
    heads = heads.float()
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _chunked(lengths: Sequence[int], size: int) -> tuple[Tensor, Tensor, list[int]]:
    """Lay out every row's first chunk, then every second one, and so on, the longest rows first.

    Return each token's place, the order of the rows, and how many have a chunk in each turn.
    """
    counts = torch.tensor(lengths)
    order = counts.argsort(descending=True, stable=True)
    rows_in_turn = (counts[:, None] > torch.arange(0, max(lengths), size)).sum(0)
    row = torch.repeat_interleave(counts)
    position = torch.arange(len(row)) - (counts.cumsum(0) - counts)[row]
    chunk = (rows_in_turn.cumsum(0) - rows_in_turn)[position // size] + order.argsort()[row]
    return chunk * size + position % size, order, rows_in_turn.tolist()
