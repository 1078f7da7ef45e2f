"""A rank's pieces of a model, beside the same tensors in Hugging Face and PEFT."""

import re

import torch
import torch.distributed as dist

from nla_megatron.compat.devices import device
from nla_megatron.models.lora_settings import LINEAR_LAYERS
from nla_megatron.weights.weight_map import WeightMap


def worst_error(gradients, reference, source):
    """Compare this rank's `gradients` with those on Hugging Face's model, as `verify` does."""
    weights = WeightMap(source.architecture)
    theirs = {n.removeprefix("model."): p.grad for n, p in reference.named_parameters()}
    floor, errors = 1e-3 * max(g.norm() for g in theirs.values() if g is not None), []
    for piece in gradients:
        whole = weights.to_megatron(piece.name, [theirs[n] for n in weights.names[piece.name]])
        wanted = whole[piece.where]
        errors.append((piece.data[: len(wanted)].cpu() - wanted).norm() / (whole.norm() + floor))
    worst = max(errors).to(device())
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()


def their_tensors(name, lora, reference, source, of):
    """Return PEFT's factors, or their gradients, joined as our adapter `name` holds them."""
    block, layer, factor = re.fullmatch(r"adapters\.(\d+)_(\w+)\.([ab])", name).groups()
    [path] = [path for path in LINEAR_LAYERS if path.endswith(layer)]
    weights, ours = WeightMap(source.architecture), f"decoder.layers.{block}.{path}.weight"
    shapes, body = weights.linear_layers, reference.base_model.model.base_model
    parts = []
    for theirs, is_adapted in zip(weights.names[ours], lora.layers[path], strict=True):
        theirs = theirs.removesuffix(".weight")
        if is_adapted:
            parts.append(of(body.get_parameter(f"{theirs}.lora_{factor.upper()}.default.weight")))
        elif factor == "b":
            parts.append(torch.zeros(shapes[theirs][0], lora.rank))
    return torch.cat(parts) if factor == "a" else weights.fuse_rows(ours, parts)
