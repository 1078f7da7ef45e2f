"""One copy of a frozen model's tensors, for all the models that are views of it."""

import re
from collections.abc import Iterator
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from nla_megatron.compat.types import Model
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.lora_settings import is_trained
from nla_megatron.models.turns import Turns
from nla_megatron.runtime.layout import Layout


class SharedBase:
    """Finds each tensor for as long as a view holds it. It keeps none alive by itself."""

    def __init__(self, turns: Turns | None = None) -> None:
        """With `turns`, the views share only the memory, and each has values of its own."""
        self.turns = turns
        self._memory = WeakValueDictionary[tuple[Layout, str, torch.Size], UntypedStorage]()

    @torch.no_grad()
    def lend(self, view: Model, architecture: Architecture, layout: Layout) -> None:
        """Freeze a hollow model, and give it the tensors that are loaded. The rest start empty."""
        for name, parameter in _base_parameters(view, architecture):
            parameter.requires_grad_(False)
            if (memory := self._memory.get((layout, name, parameter.shape))) is None:
                memory = torch.empty_like(parameter).untyped_storage()
            parameter.set_(memory, 0, parameter.shape, parameter.stride())

    def adopt(self, view: Model, architecture: Architecture, layout: Layout) -> None:
        """Take note of a view's tensors, once all are loaded."""
        parameters = dict(_base_parameters(view, architecture))
        for name, parameter in parameters.items():
            self._memory[layout, name, parameter.shape] = parameter.untyped_storage()
        if self.turns:
            self.turns.join(view, parameters.values())

    def addresses(self) -> set[int]:
        return {memory.data_ptr() for memory in self._memory.values()}


def _base_parameters(model: Model, architecture: Architecture) -> Iterator[tuple[str, Tensor]]:
    """A pipeline stage counts its blocks from 0, and these names count them over the model."""
    blocks = model.decoder.layers

    def number(local: re.Match[str]) -> str:
        return str(blocks[int(local[0])].layer_number)

    for name, parameter in model.named_parameters():
        if not is_trained(name, architecture):
            yield re.sub(r"(?<=^decoder\.layers\.)\d+", number, name), parameter
