"""Sequences gathered into batches for a forward pass: end to end, or else as padded rows.

All is worked out on the CPU, so that the GPU never waits. Shapes: B rows, S positions.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nla_megatron.compat.types import Config
from nla_megatron.compat.version import attention_cap

BATCH_TOKENS = 16384


@dataclass(frozen=True)
class TokenBatch:
    tokens: Tensor
    """`[B, S]` on CPU, as are the positions. B is 1 when packed."""
    positions: Tensor
    starts: Sequence[int]
    """Where each sequence begins, counted through Megatron's `[S, B]` order."""
    packing: Any = None

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], config: Config) -> Self:
        if _can_pack(config):
            return cls.packed(sequences, config, [0] * len(sequences))
        return cls.padded(pad_sequence(list(map(_tensor, sequences)), batch_first=True), config)

    @classmethod
    def padded(cls, tokens: Tensor, config: Config) -> Self:
        """Rows of `tokens` may be padded on the right, where causal attention hides it."""
        batch, length = tokens.shape
        tokens = F.pad(tokens, (0, -length % sequence_shards(config)))
        positions = torch.arange(tokens.shape[1]).clamp(max=length - 1)
        return cls(tokens, positions.expand_as(tokens), range(batch))

    @classmethod
    def packed(
        cls, sequences: Sequence[Sequence[int]], config: Config, shared: Sequence[int]
    ) -> Self:
        """Each sequence takes its first `shared` tokens from the one before it."""
        from nla_megatron.models.packing import packing_of

        pairs = list(zip(sequences, shared, strict=True))
        tokens = torch.cat([_tensor(ids[count:]) for ids, count in pairs])
        positions = torch.cat([torch.arange(count, len(ids)) for ids, count in pairs])
        bounds = torch.tensor([0, *(len(ids) - count for ids, count in pairs)]).cumsum(0)
        # The few tokens that make even shards count as part of the last sequence.
        spare = -len(tokens) % sequence_shards(config)
        bounds[-1] += spare
        left_out = torch.tensor(shared)
        return cls(
            F.pad(tokens, (0, spare))[None],
            F.pad(positions, (0, spare))[None],
            (bounds[:-1] - left_out).tolist(),
            packing_of(bounds, left_out, config),
        )

    def places(self, positions: Sequence[Sequence[int]]) -> Tensor:
        """Count each sequence's positions through Megatron's `[S, B]` order."""
        pairs, stride = zip(self.starts, positions, strict=True), len(self.tokens)
        places = [start + at * stride for start, wanted in pairs for at in wanted]
        return torch.tensor(places, dtype=torch.long)


def sequence_shards(config: Config) -> int:
    return config.tensor_model_parallel_size if config.sequence_parallel else 1


def batch_rows(lengths: Mapping[int, int], config: Config) -> Iterator[list[int]]:
    """Group rows of like length. Where they are padded, that is at most a quarter of a batch."""
    rows: list[int] = []
    tokens, packs = 0, _can_pack(config)
    for row in sorted(lengths, key=lengths.__getitem__, reverse=True):
        cost = lengths[row if packs or not rows else rows[0]]
        if rows and (tokens + cost > BATCH_TOKENS or lengths[row] < 0.75 * cost):
            yield rows
            rows, tokens, cost = [], 0, lengths[row]
        rows.append(row)
        tokens += cost
    if rows:
        yield rows


def _tensor(ids: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array(ids, np.int64))  # much faster than torch.tensor


def _can_pack(config: Config) -> bool:
    """These kinds of attention and of recurrence have no fused kernel for packed sequences."""
    return not (
        config.softmax_type != "vanilla"
        or attention_cap(config)
        or config.multi_latent_attention
        or config.experimental_attention_variant
        or (config.is_hybrid_model and not config.use_mamba_mem_eff_path)
    )
