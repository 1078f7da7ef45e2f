"""Adapters that stay beside their base's weights: fixed, or to be trained further."""

from collections import defaultdict
from itertools import chain

import torch
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.lora_settings import LINEAR_LAYERS, Lora, adapter_name
from nla_megatron.weights.adapter import Adapter
from nla_megatron.weights.weight_map import WeightMap, layer_of


def can_stay_unmerged(adapter: Adapter, architecture: Architecture) -> bool:
    """False if it changes more than the blocks' dense linear layers and a value head."""
    dense = set(chain(*_dense_layers(architecture).values()))
    return not adapter.whole and adapter.pairs.keys() <= dense


def attach(adapter: Adapter, model: Model, architecture: Architecture) -> None:
    """Make `model` compute what `merge_into` would, and leave its blocks' weights as they are."""
    from nla_megatron.models.lora import add_fixed_adapters
    from nla_megatron.weights.pieces import pieces

    weights, places = WeightMap(architecture), defaultdict(list)
    for piece in pieces([model]):  # a gated MLP's layer has two: its gate's rows, then the others
        places[piece.name].append(piece.where)
    factors: dict[str, tuple[Tensor, Tensor]] = {}
    for index, block in enumerate(model.decoder.layers):
        for path in LINEAR_LAYERS:
            if pair := adapter.fused(tensor := _tensor(block.layer_number - 1, path), weights):
                rows, columns = zip(*places[tensor], strict=True)
                b = torch.cat([pair.b[part] for part in rows])
                factors[f"decoder.layers.{index}.{path}"] = pair.a[:, columns[0]], b
    add_fixed_adapters(model, factors)
    adapter.head_alone.merge_into([model], architecture)


def settings_of(adapter: Adapter, architecture: Architecture) -> Lora:
    """Return the three LoRA flags that would have made `adapter`, or say why none could."""
    refusal = f"{adapter.folder} cannot be trained further"
    advice = "Put new adapters on top of it, with --nla-lora-rank."
    if not can_stay_unmerged(adapter, architecture):
        raise InputError(f"{refusal}: it changes more than attention and dense MLPs. {advice}")
    if len(sizes := {(len(pair.a), pair.scale) for pair in adapter.pairs.values()}) != 1:
        raise InputError(f"{refusal}: its layers differ in rank or alpha. {advice}")
    [(rank, scale)] = sizes
    prefix = f"{architecture.naming.block_prefix}."
    targets = {name.removeprefix(prefix).partition(".")[2] for name in adapter.pairs}
    for name in chain(*_dense_layers(architecture).values()):
        if name.endswith(tuple(targets)) and name not in adapter.pairs:
            raise InputError(f"{refusal}: it leaves out {name}, but not in every block. {advice}")
    lora = Lora.of(architecture, rank, scale * rank, sorted(targets))
    assert lora
    return lora


def copy_into(adapter: Adapter, model: Model, architecture: Architecture, lora: Lora) -> None:
    """Give `adapter`'s values to the new adapters of a model that has its `settings_of`."""
    from nla_megatron.weights.pieces import pieces

    weights, whole = WeightMap(architecture), dict[str, Tensor]()

    def b_of(layer: str) -> Tensor:
        pair = adapter.pairs.get(layer)
        return pair.b.float() if pair else torch.zeros(weights.linear_layers[layer][0], lora.rank)

    for (block, path), layers in _dense_layers(architecture).items():
        if pairs := [adapter.pairs[layer] for layer in layers if layer in adapter.pairs]:
            name = adapter_name(block, path)
            whole[f"{name}.a"] = torch.cat([pair.a for pair in pairs])
            whole[f"{name}.b"] = weights.fuse_rows(_tensor(block, path), [*map(b_of, layers)])
    for piece in pieces([model.adapters]):
        piece.data.copy_(whole[piece.name][piece.where])


def _dense_layers(architecture: Architecture) -> dict[tuple[int, str], list[str]]:
    """Return the Hugging Face layers in each of Megatron's, by its block and its path there."""
    names = WeightMap(architecture).names
    return {
        (block, path): [layer_of(name) for name in names[_tensor(block, path)]]
        for block in range(architecture.blocks)
        for path in LINEAR_LAYERS
        if _tensor(block, path) in names
    }


def _tensor(block: int, path: str) -> str:
    return f"decoder.layers.{block}.{path}.weight"
