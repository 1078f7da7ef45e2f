"""Samples as Megatron's data loader takes them: padded rows, each of which carries its plan."""

import functools
import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.utils import Split
from torch import Tensor

from nla_megatron.errors import InputError
from nla_megatron.injection.plan import NO_SITE, Plan, rescale
from nla_megatron.prompts.samples import Sample
from nla_megatron.training.cuts import Cuts

Batch = dict[str, Tensor]
"""Megatron's `tokens`, `labels`, `loss_mask` and `position_ids`, and our `nla_` keys."""

HELD_OUT_SHARE = 0.02
"""Of the rows, where the data has no held-out file."""


@dataclass(frozen=True)
class Rows:
    """Some rows of a data file."""

    samples: Any
    """Gives the `Sample` of a row's number."""
    numbers: Sequence[int]
    most_vectors: int

    @property
    def identity(self) -> dict[str, str]:
        """Checksums of some of the rows, by their names in a message."""
        vectors, texts = (hashlib.sha256(str(len(self.numbers)).encode()) for _ in range(2))
        for row in self.numbers[:: len(self.numbers) // 16 + 1]:
            vectors.update(self.samples[row].vectors.tobytes())
            data = self.samples.activations
            texts.update(ascii([data.prompt(row), data.response(row)]).encode())
        return {"data file": vectors.hexdigest()[:12], "text in the rows": texts.hexdigest()[:12]}

    def without_last(self, count: int) -> "tuple[Rows, Rows]":
        """Return the rows to train on, and the last `count`, which are held out."""
        if count >= len(self.numbers):
            raise InputError(
                f"holding out {count} of {self.samples.activations.path}'s {len(self.numbers)} "
                "rows leaves none to train on. Pass --nla-valid-data, or give more rows."
            )
        parts = self.numbers[:-count], self.numbers[-count:]
        return replace(self, numbers=parts[0]), replace(self, numbers=parts[1])


@dataclass(frozen=True)
class SampleStream:
    """Epoch after epoch of `rows`, without end, each in an order that only `seed` decides.

    So Megatron's count of consumed samples is all that resuming needs, under any layout.
    """

    rows: Rows
    split: Split
    seq_length: int
    scale: float | None
    seed: int
    batch: int | None = None
    """If given, all epochs have one order, and rows of no weight fill their last batch."""
    cuts: Cuts | None = None

    def __len__(self) -> int:
        return 2**48

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """torch's loader asks for a whole batch with this, which is several times faster."""
        numbers, most = list(map(self._number, indices)), self.rows.most_vectors
        samples = list(map(self._sample, indices, numbers))
        batch = as_batch(samples, numbers, self.seq_length, most, self.scale)
        batch["loss_mask"][[self._place(i)[1] >= len(self.rows.numbers) for i in indices]] = 0
        if self.split != Split.train:
            # The next sample's vectors, as a control. Cycled, in case it has fewer.
            others = (self.rows.samples[self._number(index, ahead=1)].vectors for index in indices)
            controls = [
                replace(sample, vectors=np.resize(other, sample.vectors.shape))
                for sample, other in zip(samples, others, strict=True)
            ]
            batch["nla_shuffled"] = _padded_vectors(controls, most, self.scale)
        rows = zip(*(column.unbind() for column in batch.values()), strict=True)
        return [dict(zip(batch, row, strict=True)) for row in rows]

    def _place(self, index: int) -> tuple[int, int]:
        """Return the epoch, and the place in it. Those past the rows' end are fillers."""
        count = len(self.rows.numbers)
        return (0, index % (count + -count % self.batch)) if self.batch else divmod(index, count)

    def _number(self, index: int, ahead: int = 0) -> int:
        (epoch, place), numbers = self._place(index), self.rows.numbers
        return numbers[epoch_order(self.seed, epoch, len(numbers))[(place + ahead) % len(numbers)]]

    def _sample(self, index: int, number: int) -> Sample:
        if self.cuts:
            return self.cuts.sample(number, random.Random(f"cut {self.seed} {index}"))
        return self.rows.samples[number]


def as_batch(
    samples: Sequence[Sample], numbers: Sequence[int], length: int, most: int, scale: float | None
) -> Batch:
    """Return `samples`, padded to `length` positions and to the `most` vectors, of norm `scale`."""
    tokens = np.zeros((len(samples), length + 1), np.int64)
    slots = np.full((len(samples), length), NO_SITE)
    for row, sample in enumerate(samples):
        tokens[row, : len(sample.tokens)] = sample.tokens
        slots[row, sample.sites] = range(len(sample.sites))
    prompts = np.array([sample.prompt_length for sample in samples])
    # The last token is only a label. With no response, it is what a reconstructor reads.
    read = np.maximum([len(sample.tokens) - 1 for sample in samples], prompts)
    positions = np.tile(np.arange(length), (len(samples), 1))
    has_loss = (prompts[:, None] - 1 <= positions) & (positions < read[:, None])
    columns = {
        "tokens": tokens[:, :-1],
        "labels": tokens[:, 1:],
        "loss_mask": has_loss.astype(np.float32),
        "position_ids": positions,
        "nla_slots": slots,
        "nla_length": read,
        "nla_number": np.array(numbers),
    }
    batch = {name: torch.from_numpy(column) for name, column in columns.items()}
    return batch | {"nla_vectors": _padded_vectors(samples, most, scale)}


def plan_of(batch: Batch) -> Plan:
    """Join the plans of a batch's rows into one."""
    slots, vectors = batch["nla_slots"], batch["nla_vectors"]
    first = torch.arange(len(slots)).unsqueeze(1) * vectors.shape[1]
    return Plan(torch.where(slots == NO_SITE, slots, slots + first), vectors.flatten(0, 1))


def _padded_vectors(samples: Sequence[Sample], most: int, scale: float | None) -> Tensor:
    padded = np.zeros((len(samples), most, samples[0].vectors.shape[1]), np.float32)
    for row, sample in zip(padded, samples, strict=True):
        row[: len(sample.vectors)] = sample.vectors
    return rescale(torch.from_numpy(padded), scale)


@functools.lru_cache(maxsize=4)
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    # Unlike Generator's, RandomState's stream is frozen, so a NumPy upgrade keeps a run's order.
    return np.random.RandomState([seed, epoch]).permutation(count)
