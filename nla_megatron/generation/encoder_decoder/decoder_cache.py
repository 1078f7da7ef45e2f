"""The two halves of a decoder's state, and the one object that keeps them in step."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.compat.types import Model

FIRST_CAPACITY = 128
"""Each step reads the whole capacity, but each growth costs as much as dozens of steps."""


@dataclass(frozen=True)
class Half:
    """One kind of attention's keys and values, for this rank's heads."""

    keys_values: Tensor
    """`[layers, 2, rows, heads, capacity, channels]`."""
    padding: Tensor
    """`[rows, capacity]`, true where a slot holds padding."""

    @property
    def rows(self) -> int:
        return self.keys_values.shape[2]

    @property
    def capacity(self) -> int:
        return self.keys_values.shape[4]

    def grown(self, needed: int) -> Self:
        """Return this half if it has `needed` slots, else a copy that is at least twice as long."""
        if needed <= self.capacity:
            return self
        more = max(needed, 2 * self.capacity) - self.capacity
        return type(self)(F.pad(self.keys_values, (0, 0, 0, more)), F.pad(self.padding, (0, more)))


class Cache:
    """Pairs the sources' `memory`, which is only ever read, with the `past` of `length` tokens.

    Consecutive rows of the past share a source: with k rows each, row r reads source r // k.
    """

    def __init__(self, model: Model, memory: Half, past: Half, length: int = 0) -> None:
        _check(model, "memory", memory, "cross_attention")
        _check(model, "past", past, "self_attention")
        if past.rows % memory.rows:
            raise ValueError(
                f"the past's batch of {past.rows} rows is not a whole number of samples for each "
                f"of the memory's {memory.rows} sources"
            )
        if not 0 <= length <= past.capacity:
            raise ValueError(f"{length} tokens do not fit the past's capacity of {past.capacity}")
        self.model, self.memory, self.past, self.length = model, memory, past, length

    @classmethod
    def empty(
        cls, model: Model, memory: Half, *, samples: int = 1, capacity: int = FIRST_CAPACITY
    ) -> Self:
        """Return the cache of `samples` rows for each source, before their first token."""
        layers, rows = model.decoder.layers, memory.rows * samples
        shape = (len(layers), 2, rows, layers[0].self_attention.heads, capacity)
        keys_values = memory.keys_values.new_zeros(*shape, model.config.kv_channels)
        return cls(model, memory, Half(keys_values, memory.padding.new_zeros(rows, capacity)))

    @contextlib.contextmanager
    def extending(self, count: int) -> Iterator[Half]:
        """Yield a past with `count` free slots after `length`. Keep them if the block succeeds."""
        end, model = self.length + count, self.model
        if model.position_embedding_type == "learned_absolute" and end > model.max_sequence_length:
            raise ValueError(
                f"{end} decoder tokens are more than the model's {model.max_sequence_length} "
                "learned positions"
            )
        past = self.past.grown(end)
        try:
            yield past
        except BaseException:
            # Masking is not enough: a NaN left in a free slot would survive it.
            past.keys_values[..., self.length : end, :] = 0
            past.padding[:, self.length : end] = False
            raise
        self.past, self.length = past, end


def _check(model: Model, name: str, half: Half, attention: str) -> None:
    tensor, layers = half.keys_values, model.decoder.layers
    if tensor.ndim != 6 or tensor.shape[1] != 2 or not tensor.numel() or half.padding.ndim != 2:
        raise ValueError(
            f"the {name} must be [layers, 2, rows, heads, capacity, channels] with a mask "
            f"[rows, capacity], got {list(tensor.shape)} and {list(half.padding.shape)}"
        )
    module = getattr(layers[0], attention)
    weight = module.linear_proj.weight
    for what, found, other, wanted in [
        ("layers", len(tensor), "the model", len(layers)),
        ("heads", tensor.shape[3], "this rank of the model", module.heads),
        ("channels", tensor.shape[5], "the model", model.config.kv_channels),
        ("dtype", tensor.dtype, "the model", weight.dtype),
        ("device", tensor.device, "the model", weight.device),
        ("batch", half.rows, "its padding mask", half.padding.shape[0]),
        ("capacity", half.capacity, "its padding mask", half.padding.shape[1]),
        ("mask dtype", half.padding.dtype, "a padding mask", torch.bool),
    ]:
        if found != wanted:
            raise ValueError(f"{what}: the {name} has {found}, but {other} has {wanted}")
