"""Frozen models that take turns in the same GPU memory, while the idle ones wait in host memory.

A model always comes back to the same addresses, so its CUDA graphs stay valid.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from nla_megatron.compat.types import Model
from nla_megatron.runtime.ranks import use_layout

_PIECE = 2**24
"""In bytes. Torch rounds each piece of pinned memory up to a power of two."""

_TURNS = weakref.WeakKeyDictionary[nn.Module, "Turns"]()


def use_model(model: Model) -> None:
    """Make its groups Megatron's, and its weights the GPU's. Call this before running a model."""
    use_layout(model.config)
    if turns := _TURNS.get(model):
        turns.bring_in(model)


class Turns:
    def __init__(self) -> None:
        self._pieces = weakref.WeakKeyDictionary[nn.Module, list[tuple[Tensor, Tensor]]]()
        """Where each piece of a model belongs, and its copy on the host."""
        self._present: weakref.ref[nn.Module] | None = None

    def vacate(self) -> None:
        """Call this before anything else writes to the models' memory."""
        self._present = None

    def join(self, model: Model, weights: Iterable[Tensor]) -> None:
        """`weights` are those that other models overwrite. They hold this one's values now."""
        places = (p for w in weights for p in w.detach().view(-1).view(torch.uint8).split(_PIECE))
        self._pieces[model] = [(p, p.to("cpu", non_blocking=True, copy=True)) for p in places]
        _TURNS[model], self._present = self, weakref.ref(model)

    def bring_in(self, model: Model) -> None:
        if not (self._present and self._present() is model):
            self.vacate()  # in case the copy is interrupted
            for place, values in self._pieces[model]:
                place.copy_(values, non_blocking=True)
            self._present = weakref.ref(model)
