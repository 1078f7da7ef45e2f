"""A LoRA adapter's tensors, whichever format they came in, and merging them into a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.weights.weight_map import OUTPUT, WeightMap, layer_of

if TYPE_CHECKING:
    from nla_megatron.weights.pieces import Piece

_UNTIED = "untie_embeddings_and_output_weights"
MERGE_IT = "Merge the adapter with PEFT's merge_and_unload(), save the result, and name that."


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
    whole: dict[str, Tensor] = field(default_factory=dict)
    """Tensors that replace the base's, before the pairs are added. By their Hugging Face names."""

    def fitted(self, architecture: Architecture) -> Architecture:
        """Return the base's `architecture`, untied if the LM head and embedding now differ."""
        names = WeightMap(architecture).vocabulary_tensors()
        embedding, head = map(self.whole.get, names)
        if embedding is head and not any(layer_of(name) in self.pairs for name in names):
            return architecture
        return replace(architecture, flags=architecture.flags | {_UNTIED: True})

    @property
    def changes_nothing(self) -> bool:
        adds = any(pair.scale and pair.a.any() and pair.b.any() for pair in self.pairs.values())
        return not adds and not self.whole and self.head is None

    def check(self, architecture: Architecture, base: str) -> None:
        """Refuse an adapter that does not fit its `base`, or that would spoil it."""
        weights, table = WeightMap(architecture), (architecture.vocab_size, architecture.width)
        vocabulary = weights.vocabulary_tensors()
        shapes = weights.linear_layers | dict.fromkeys(map(layer_of, vocabulary), table)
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
        known = {*vocabulary, *(name for names in weights.names.values() for name in names)}
        for name, tensor in self.whole.items():
            if name not in known:
                raise InputError(f"{self.folder} holds {name}, which is not supported. {MERGE_IT}")
            if name in vocabulary and tensor.shape != table:
                raise InputError(
                    f"{self.folder} has {list(tensor.shape)} for {name}, and {base} has "
                    f"{list(table)}. If its vocabulary was resized: {MERGE_IT}"
                )
            if not tensor.isfinite().all():
                raise InputError(f"{self.folder}: {name} is not finite.")
        if self.head is not None and self.head.shape != (architecture.width,) * 2:
            raise InputError(f"{self.folder}'s value head is {list(self.head.shape)}. {advice}")

    def on(self, other: "Adapter") -> "Adapter":
        """Return one adapter that does what this one does on top of `other`."""
        pairs = {name: pair.on(other.pairs.get(name)) for name, pair in self.pairs.items()}
        return Adapter(
            self.folder, other.pairs | pairs, other.head if self.head is None else self.head
        )

    def merge_into(self, chunks: Sequence[Model], architecture: Architecture) -> None:
        """Add to the weights in place. Each sum is taken in float32, and rounded once."""
        from nla_megatron.weights.pieces import pieces

        weights = WeightMap(architecture)
        for piece in pieces(chunks):
            if not self.whole.keys().isdisjoint(weights.names.get(piece.name, [])):
                self._replace(piece, weights)
            if piece.name == OUTPUT and self.head is not None:
                piece.data.copy_(self.head[piece.where])
            elif pair := self.fused(piece.name, weights):
                (rows, columns), here = piece.where, piece.data.device
                a, b = pair.a[:, columns].to(here), pair.b[rows].to(here)
                real = piece.data[: len(b)]  # the other rows pad the vocabulary
                real.copy_(torch.addmm(real.float(), b, a))

    def fused(self, tensor: str, weights: WeightMap) -> Pair | None:
        """Return what this adds to one of Megatron's tensors: in float32, with a scale of 1."""
        layers = [layer_of(name) for name in weights.names.get(tensor, [])]
        if not (pairs := [self.pairs[name] for name in layers if name in self.pairs]):
            return None
        bs = [
            self.pairs[name].b.float() * self.pairs[name].scale
            if name in self.pairs
            else torch.empty(weights.linear_layers[name][0], 0)
            for name in layers
        ]
        a = torch.cat([pair.a.float() for pair in pairs])
        return Pair(a, weights.fuse_rows(tensor, [torch.block_diag(*bs)]), 1.0)

    @property
    def head_alone(self) -> "Adapter":
        return Adapter(self.folder, {}, self.head)

    def _replace(self, piece: "Piece", weights: WeightMap) -> None:
        """Of the tensors that Megatron fuses in `piece`, overwrite those that this has whole."""
        parts = []
        empty = torch.empty(piece.shape, device="meta")
        for name, old in weights.to_hugging_face(piece.name, empty).items():
            parts.append(self.whole.get(name, torch.tensor(torch.nan).expand(old.shape)))
            if parts[-1].shape != old.shape:
                raise InputError(
                    f"{self.folder} has {list(parts[-1].shape)} for {name}, but its base has "
                    f"{list(old.shape)}. Name the right base with --nla-adapter-base."
                )
        new = weights.to_megatron(piece.name, parts)[piece.where].to(piece.data)
        real = piece.data[: len(new)]
        real.copy_(torch.where(new.isnan(), real, new))


class StoredAdapter(Protocol):
    """A folder in one of the formats, of which no tensor has been read yet."""

    base: str | None
    base_checksum: str | None
    sidecar: Sidecar | None
    last_block: int | None
    """Only a reconstructor has one."""

    def read(self, architecture: Architecture) -> Adapter: ...
