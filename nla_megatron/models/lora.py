"""LoRA, as a transform of a built model: freeze it, and hook an adapter onto its linear layers.

Megatron fuses q, k and v into one layer, and gate and up into another, but in PEFT each has its own
pair. So an adapter here stacks k `A`s, and each row of its `B` reads the one that it belongs to.
Shapes: r the rank, k the adapted parts of the layer; `in` and `out` are this rank's.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from nla_megatron.compat.layer_seams import (
    is_whole_linear,
    mark_parameter,
    multiply_with,
    product_of,
)
from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError
from nla_megatron.kernels.low_rank import Factors, adapted_linear, add_product
from nla_megatron.models.fused_rows import fused_rows
from nla_megatron.models.lora_settings import ADAPTERS, Lora, adapter_name
from nla_megatron.models.norm import normalize


def add_adapters(model: Model, lora: Lora) -> None:
    """Freeze a model chunk, and give it adapters that change nothing until they are trained."""
    model.requires_grad_(False)
    adapters = Adapters(model.config)
    for block in model.decoder.layers:
        layers = dict(block.named_modules())
        for path in filter(layers.__contains__, lora.layers):  # experts, for one, have other names
            name = adapter_name(block.layer_number - 1, path)
            adapter = LoraLayer(layers[path], name, lora.layers[path], lora, model.pg_collection.tp)
            adapters.add_module(name, adapter)
            _attach(adapter, layers[path], lambda: adapters.are_on)
    model.add_module(ADAPTERS, adapters)


class Adapters(MegatronModule):
    """All of a chunk's, apart from its layers, whose checkpoint entries so stay as they were."""

    are_on = True

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        """Run the model as its base for a while."""
        self.are_on = False
        try:
            yield
        finally:
            self.are_on = True


def add_fixed_adapters(model: Model, factors: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """Make each named layer act as if `b @ a` were added to its weight, which stays as it is."""
    for name, (a, b) in factors.items():
        layer = model.get_submodule(name)
        _attach(FixedLoraLayer(layer, name, a, b, model.pg_collection.tp), layer, lambda: True)


class LowRank(nn.Module):
    """Adds to a layer's output. Of its two factors, one is split as the layer is."""

    def __init__(self, layer: Any, name: str, group: Any) -> None:
        super().__init__()
        self._group, self._shards_sequence = group, layer.config.sequence_parallel
        self._splits_input = name.endswith(("linear_proj", "out_proj", "linear_fc2"))

    def factors(self) -> Factors:
        raise NotImplementedError

    def forward(self, hidden: Tensor, output: Tensor) -> Tensor:
        """Ranks exchange only the narrow product, where the layer exchanges the whole width."""
        match self._splits_input, self._shards_sequence:
            case True, True:
                exchange = tensor_parallel.reduce_scatter_to_sequence_parallel_region
            case True, False:
                exchange = tensor_parallel.reduce_from_tensor_model_parallel_region
            case False, True:
                exchange = tensor_parallel.gather_from_sequence_parallel_region
            case _:
                exchange = tensor_parallel.copy_to_tensor_model_parallel_region
        a, b, scale = self.factors()
        return add_product(output, exchange(F.linear(hidden, a), group=self._group) * scale, b)


class FixedLoraLayer(LowRank):
    """A finished adapter, with its scale in `b`. No optimizer or checkpoint sees it."""

    def __init__(self, layer: Any, name: str, a: Tensor, b: Tensor, group: Any) -> None:
        super().__init__(layer, name, group)
        self._a, self._b = (factor.to(layer.weight).contiguous() for factor in (a, b))

    def factors(self) -> Factors:
        return self._a, self._b, 1.0


class LoraLayer(LowRank):
    """An adapter to train: `a` `[k·r, in]` and `b` `[out, r]`."""

    reads: Tensor

    def __init__(
        self, layer: Any, name: str, parts: Sequence[str | None], lora: Lora, group: Any
    ) -> None:
        super().__init__(layer, name, group)
        config, weight, self._scale = layer.config, layer.weight, lora.scale
        self._is_gated = name.endswith("linear_fc1") and config.gated_linear_unit

        adapted = torch.tensor([index for index, part in enumerate(parts) if part])
        reads = _part_of_each_row(layer, name, len(parts), group)[:, None] == adapted
        self._is_one_part = len(parts) == 1
        self.register_buffer("reads", reads[..., None].to(weight), persistent=False)

        # PEFT's start, drawn whole so that it does not depend on the layout.
        shards = group.size() if self._splits_input else 1
        width, seed = weight.shape[1] * shards, zlib.crc32(f"{lora.seed} {name}".encode())
        whole = torch.empty(len(adapted) * lora.rank, width)
        whole.uniform_(-(width**-0.5), width**-0.5, generator=torch.Generator().manual_seed(seed))
        self.a = nn.Parameter(whole.chunk(shards, 1)[group.rank() % shards].to(weight).contiguous())
        self.b = nn.Parameter(weight.new_zeros(len(weight), lora.rank))

        split, replicated = (self.a, self.b) if self._splits_input else (self.b, self.a)
        tensor_parallel.set_tensor_model_parallel_attributes(split, True, self._splits_input, 1)
        # Each rank then sees a part of the sequence, so Megatron must sum these gradients.
        mark_parameter(replicated, sequence_parallel=config.sequence_parallel)

    def factors(self) -> Factors:
        b = self.b if self._is_one_part else (self.b[:, None] * self.reads).flatten(1)
        return self.a, b, self._scale

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        shards = make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"a": 1} if self._splits_input else {"b": 0},
            tp_group=self._group,
            dp_cp_group=metadata["dp_cp_group"],
        )
        if self._is_gated:  # each rank holds a part of gate, and then a part of up
            shards[f"{prefix}b"] = apply_swiglu_sharded_factory(shards[f"{prefix}b"], ())
        return shards


def _attach(adapter: LowRank, layer: Any, is_on: Callable[[], bool]) -> None:
    """A layer that one rank holds whole runs with its adapters as one operation."""
    if not is_whole_linear(layer):
        layer.register_forward_hook(_adding(adapter, is_on))
        return
    product = product_of(layer) or _AdaptedProduct(layer)
    product.adapters.append((adapter, is_on))
    multiply_with(layer, product)


@dataclass
class _AdaptedProduct:
    layer: Any
    adapters: list[tuple[LowRank, Callable[[], bool]]] = field(default_factory=list)

    def __call__(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        factors = [adapter.factors() for adapter, is_on in self.adapters if is_on()]
        return adapted_linear(hidden, self.layer.weight, bias, factors)


def _adding(adapter: LowRank, is_on: Callable[[], bool]) -> Any:
    def hook(layer: Any, inputs: tuple[Tensor], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not is_on():
            return output
        hidden, config = inputs[0], layer.config
        if hasattr(layer, "layer_norm_weight"):  # Transformer Engine fuses the norm into the layer
            bias = layer.layer_norm_bias if config.normalization == "LayerNorm" else None
            hidden = normalize(
                hidden,
                layer.layer_norm_weight,
                bias,
                eps=config.layernorm_epsilon,
                zero_centered=config.layernorm_zero_centered_gamma,
            )
        return adapter(hidden, output[0]), output[1]

    return hook


def _part_of_each_row(layer: Any, name: str, parts: int, group: Any) -> Tensor:
    """Return `[out]`: which of the fused layers each of this rank's rows is from."""
    rows = len(layer.weight)
    if parts < 3:
        return torch.arange(parts).repeat_interleave(rows // parts)
    fused = fused_rows(name.partition("_")[2], vars(layer.config) | {"group_query_attention": True})
    if fused is None or len(fused.order) != rows * group.size():
        raise InputError("LoRA needs attention whose projection holds q, k and v, and no more.")
    return fused.parts.chunk(group.size())[group.rank()]
