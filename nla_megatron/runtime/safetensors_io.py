"""A model's weights to and from a Hugging Face folder, one tensor in memory at a time."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.pieces import pieces
from nla_megatron.models.weights import LM_HEAD, VALUE_HEAD, WeightMap
from nla_megatron.runtime.source import VALUE_HEAD_FILE

SHARD_BYTES = 4 * 2**30
_INDEX = "model.safetensors.index.json"
_BASE_PREFIX = re.compile(r"^((model|transformer|language_model)\.)*")


class StoredTensors:
    """A folder's tensors, by their names without the base model's prefix."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files = [folder / "model.safetensors"]
        if (folder / _INDEX).is_file():
            names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
            files = [folder / name for name in sorted(set(names))]
        self._places = {}
        for file in files:
            with _open(file) as tensors:
                self._places |= {_BASE_PREFIX.sub("", key): (file, key) for key in tensors.keys()}  # noqa: SIM118
        if (folder / VALUE_HEAD_FILE).is_file():
            self._places[VALUE_HEAD] = (folder / VALUE_HEAD_FILE, "weight")

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._places:
            raise InputError(f"{self.folder} lacks the tensor {name}, which its config calls for.")
        file, key = self._places[name]
        with _open(file) as tensors:
            return tensors.get_tensor(key)


def stored_dtype(folder: Path, architecture: Architecture) -> torch.dtype:
    name = WeightMap(architecture).names["decoder.layers.0.mlp.linear_fc2.weight"][0]
    return StoredTensors(folder)[name].dtype


def import_weights(
    chunks: Sequence[Any], folder: Path, architecture: Architecture, *, skip: str | None
) -> None:
    """Fill this rank's parameters, but for the tensor `skip`."""
    stored, weights = StoredTensors(folder), WeightMap(architecture)
    local = [piece for piece in pieces(chunks) if piece.name != skip]
    _check_blocks_match({piece.name for piece in local}, weights.names)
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
    weights, prefix = WeightMap(architecture), architecture.family.base_prefix
    shard: dict[str, Tensor] = {}
    homes: dict[str, str] = {}

    def flush() -> None:
        file = f"model-{len(set(homes.values())) + 1:05d}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        homes.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, whole in tensors:
        for key, tensor in weights.to_hugging_face(name, whole).items():
            if key == VALUE_HEAD:
                save_file({"weight": tensor}, folder / VALUE_HEAD_FILE)
                continue
            if sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
                flush()
            shard[key if key == LM_HEAD else f"{prefix}.{key}"] = tensor
    if not homes:
        save_file(shard, folder / "model.safetensors", {"format": "pt"})
    else:
        flush()
        (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2))


def _check_blocks_match(built: set[str], expected: Iterable[str]) -> None:
    """A script's own layer spec may have parameters that the family lacks, or lack some."""
    blocks = tuple({found[0] for name in built if (found := re.match(r".*\.layers\.\d+\.", name))})
    names = set(expected)
    if odd := (built - names) | {name for name in names - built if name.startswith(blocks)}:
        raise InputError(
            f"the model that was built and the Hugging Face model differ in {min(odd)}. "
            "Drop the flags or --spec that change the architecture."
        )


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot read {file} ({error}). Download it again, or save the model as safetensors: "
            "pickled weights are never read."
        ) from None
