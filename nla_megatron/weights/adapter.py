"""A LoRA adapter's tensors, whichever format they came in, and merging them into a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.weights.weight_map import OUTPUT, WeightMap, layer_of


@dataclass(frozen=True, eq=False)
class Pair:
    """It adds `scale * b @ a` to a layer's weight `[out, in]`."""

    a: Tensor
    b: Tensor
    scale: float

    def on(self, other: "Pair | None") -> "Pair":
        """Return one pair that adds what both do."""
        if other is None:
            return self
        a = torch.cat([other.a.float(), self.a.float()])
        b = torch.cat([other.b.float() * other.scale, self.b.float() * self.scale], dim=1)
        return Pair(a, b, 1.0)


@dataclass(frozen=True, eq=False)
class Adapter:
    folder: Path
    pairs: dict[str, Pair]
    """By the Hugging Face layer's name, without the base model's prefix."""
    head: Tensor | None = None
    """A reconstructor's value head, whole."""

    def check(self, architecture: Architecture, base: str) -> None:
        """Refuse an adapter that does not fit its `base`, or that would spoil it."""
        shapes = WeightMap(architecture).linear_layers()
        advice = f"It is for another model than {base}: name that with --nla-adapter-base."
        for name, pair in self.pairs.items():
            if name not in shapes:
                raise InputError(f"{self.folder} adapts {name}, which its base lacks. {advice}")
            if (shape := (len(pair.b), pair.a.shape[1])) != shapes[name]:
                raise InputError(
                    f"{self.folder} takes {name} to be {list(shape)}, but it is "
                    f"{list(shapes[name])}. {advice}"
                )
            if not (pair.a.isfinite().all() and pair.b.isfinite().all()):
                raise InputError(f"{self.folder}: the adapter of {name} is not finite.")
        if self.head is not None and self.head.shape != (architecture.width,) * 2:
            raise InputError(f"{self.folder}'s value head is {list(self.head.shape)}. {advice}")

    def on(self, other: "Adapter") -> "Adapter":
        """Return one adapter that does what this one does on top of `other`."""
        pairs = {name: pair.on(other.pairs.get(name)) for name, pair in self.pairs.items()}
        return Adapter(
            self.folder, other.pairs | pairs, other.head if self.head is None else self.head
        )

    def merge_into(self, chunks: Sequence[Any], architecture: Architecture) -> None:
        """Add to the weights in place. Each sum is taken in float32, and rounded once."""
        from nla_megatron.weights.pieces import pieces

        weights = WeightMap(architecture)
        shapes = weights.linear_layers()
        for piece in pieces(chunks):
            layers = [layer_of(name) for name in weights.names.get(piece.name, ())]
            if piece.name == OUTPUT and self.head is not None:
                piece.data.copy_(self.head[piece.where])
            elif pairs := [self.pairs[name] for name in layers if name in self.pairs]:
                bs = [
                    self.pairs[name].b.float() * self.pairs[name].scale
                    if name in self.pairs
                    else torch.empty(shapes[name][0], 0)
                    for name in layers
                ]
                b = weights.fuse_rows(piece.name, [torch.block_diag(*bs)])
                a = torch.cat([pair.a.float() for pair in pairs])
                (rows, columns), here = piece.where, piece.data.device
                total = torch.addmm(piece.data.float(), b[rows].to(here), a[:, columns].to(here))
                piece.data.copy_(total)


class StoredAdapter(Protocol):
    """A folder in one of the formats, of which no tensor has been read yet."""

    base: str | None
    base_checksum: str | None
    sidecar: Sidecar | None
    last_block: int | None
    """Only a reconstructor has one."""

    def read(self, architecture: Architecture) -> Adapter: ...
