"""One rank's three passes over its shard of the vocabulary, in plain torch."""

from functools import cached_property

import torch
from torch import Tensor

from nla_megatron.sampling import twin
from nla_megatron.sampling.batch import SPARE_BITS, Batch


class Shard:
    """The tokens from `first_id` up. Arguments and results are int64, with a row for each draw."""

    def __init__(self, batch: Batch, first_id: int) -> None:
        self.batch = batch
        self.first_id = first_id
        self.length = max(0, min(batch.scores.shape[1], batch.vocab_size - first_id))
        self.spare_bits = SPARE_BITS[batch.scores.dtype]
        self.id_bits = (batch.vocab_size - 1).bit_length()
        self.place_bits = 32 - self.spare_bits + self.id_bits
        # Weights are whole numbers of this unit, so that their sum is the same in any order.
        self.unit = 2.0 ** (self.id_bits - 62)
        self.temperature = twin.per_row(batch, batch.temperature).clamp(1e-30, 1e30)

    def best_place(self) -> Tensor:
        """Return the lowest place."""
        return torch.cat([self._places, self._filled(2**63 - 1)], dim=1).amin(-1, keepdim=True)

    def histogram(
        self, best: Tensor | None, cut: Tensor, prefix: Tensor, shift: int, bits: int
    ) -> Tensor:
        """Sum by digit the weights, or without `best` the tokens, at places up to `cut`.

        The digit is the `bits` above bit `shift`, in the places whose higher bits are `prefix`.
        """
        places = self._places
        amounts = ((places <= cut) & (places >> (shift + bits) == prefix)).long()
        if best is not None:
            amounts *= (self._weights(best) / self.unit).long()
        return self._filled(0, 2**bits).scatter_add_(-1, (places >> shift) % 2**bits, amounts)

    def fastest(self, best: Tensor, cut: Tensor, streams: Tensor) -> Tensor:
        """Race the places up to `cut`. Return the winner's speed and id in one number, or -1."""
        weights = self._weights(best)
        uniform = (twin.high_bits(twin.split_mix(streams, self._ids), 32).double() + 0.5) / 2**32
        speeds = (weights / -torch.log1p(-uniform)).float()
        entries = (speeds.view(torch.int32).long() << 32) + self._ids
        entries = entries.masked_fill((weights == 0) | (self._places > cut), -1)
        return torch.cat([entries, self._filled(-1)], dim=1).amax(-1, keepdim=True)

    def _filled(self, value: int, columns: int = 1) -> Tensor:
        return torch.full((self.batch.size, columns), value, device=self.batch.scores.device)

    def _weights(self, best: Tensor) -> Tensor:
        rank = 2 ** (31 - self.spare_bits) - (best >> self.id_bits)
        top = (rank.abs() << self.spare_bits).int().view(torch.float32) * rank.sign()
        return ((self._scores - top) / self.temperature).exp().nan_to_num(0)

    @cached_property
    def _ids(self) -> Tensor:
        return self.first_id + torch.arange(self.length, device=self.batch.scores.device)

    @cached_property
    def _scores(self) -> Tensor:
        scores = twin.select_rows(self.batch)[:, : self.length].float()
        return scores.nan_to_num(-torch.inf, torch.inf, -torch.inf)

    @cached_property
    def _places(self) -> Tensor:
        magnitudes = self._scores.abs().view(torch.int32).long() >> self.spare_bits
        ranks = torch.where(self._scores < 0, -magnitudes, magnitudes)
        return ((2 ** (31 - self.spare_bits) - ranks) << self.id_bits) + self._ids
