"""A model's weights to and from a Hugging Face folder, one tensor in memory at a time."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.weights.hugging_face_folder import (
    INDEX_FILE,
    VALUE_HEAD_FILE,
    WEIGHTS_FILE,
    read_tensors,
    save_tensors,
    with_experts_stacked,
)
from nla_megatron.weights.pieces import pieces
from nla_megatron.weights.weight_map import LM_HEAD, VALUE_HEAD, Skips, WeightMap, is_second_name

SHARD_BYTES = 4 * 2**30


def stored_dtype(folder: Path, architecture: Architecture) -> torch.dtype:
    """Return the narrowest precision that rounds none of the model's tensors."""
    stored = read_tensors(folder)
    names = [name for fused in WeightMap(architecture).names.values() for name in fused]
    return functools.reduce(torch.promote_types, {stored[name].dtype for name in names})


def import_weights(
    chunks: Sequence[Model], folder: Path, architecture: Architecture, *, skips: Skips
) -> None:
    """Fill this rank's parameters, less those that `skips` accepts."""
    stored, weights = read_tensors(folder), WeightMap(architecture)
    built = [piece for piece in pieces(chunks) if not is_second_name(piece.name)]
    local = [piece for piece in built if not skips(piece.name, piece.data)]
    known = weights.names.keys() & {piece.name for piece in built}
    _check_blocks_match(known | {piece.name for piece in local}, weights.names)
    for piece in local:
        whole = weights.to_megatron(piece.name, [stored[n] for n in weights.names[piece.name]])
        shape = piece.shape
        if weights.has_vocabulary_rows(piece.name):
            shape = (architecture.vocab_size, *shape[1:])
        if whole.shape != shape:
            raise InputError(
                f"{' + '.join(weights.names[piece.name])} in {folder} is {list(whole.shape)}, "
                f"but the config and flags call for {list(shape)}."
            )
        part = whole[piece.where]
        piece.data[: len(part)] = part
        piece.data[len(part) :] = 0


def export_weights(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, architecture: Architecture
) -> None:
    """Write whole Megatron tensors as `model.safetensors`, or as shards with an index."""
    assert architecture.family is not None
    weights, family = WeightMap(architecture), architecture.family
    shard: dict[str, Tensor] = {}
    homes: dict[str, str] = {}

    def flush() -> None:
        file = f"model-{len(set(homes.values())) + 1:05d}.safetensors"
        save_tensors(shard, folder / file)
        homes.update(dict.fromkeys(shard, file))
        shard.clear()

    theirs: Iterable[tuple[str, Tensor]] = chain.from_iterable(
        weights.to_hugging_face(name, whole).items()
        for name, whole in tensors
        if not is_second_name(name)
    )
    for key, tensor in with_experts_stacked(theirs) if family.stacks_experts else theirs:
        if key == VALUE_HEAD:
            save_tensors({"weight": tensor}, folder / VALUE_HEAD_FILE)
            continue
        if sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
            flush()
        shard[key if key == LM_HEAD else family.base_prefix + key] = tensor
    if not homes:
        save_tensors(shard, folder / WEIGHTS_FILE)
    else:
        flush()
        index = {"metadata": {}, "weight_map": homes}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _check_blocks_match(built: set[str], expected: Iterable[str]) -> None:
    """A script's own layer spec may have parameters that the family lacks, or lack some."""
    blocks = tuple({found[0] for name in built if (found := re.match(r".*\.layers\.\d+\.", name))})
    names = set(expected)
    kinds = {name.partition("[")[0] for name in built}  # other ranks may hold the other experts
    lacking = {n for n in names if n.startswith(blocks) and n.partition("[")[0] not in kinds}
    if odd := (built - names) | lacking:
        raise InputError(
            f"the model that was built and the Hugging Face model differ in {min(odd)}. "
            "Drop the flags or --spec that change the architecture."
        )
