"""A Megatron checkpoint that holds only adapters, and the file that says what they adapt."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.data.atomic import atomic_file
from nla_megatron.data.checkpoint_folder import keep
from nla_megatron.data.sidecar_files import find_sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.lora_settings import ADAPTERS, Lora, adapter_name, is_trained
from nla_megatron.weights.adapter import Adapter, Pair
from nla_megatron.weights.hugging_face_folder import read_json
from nla_megatron.weights.weight_map import OUTPUT, WeightMap, layer_of

FORMAT_VERSION = 1
FILE = "lora.json"


@dataclass(frozen=True)
class LoraRecord:
    lora: Lora
    base: str
    base_checksum: str

    @classmethod
    def load(cls, root: Path) -> Self | None:
        if not (file := root / FILE).is_file():
            return None
        values = read_json(file)
        try:
            if values["format_version"] > FORMAT_VERSION:
                raise InputError(f"{file} is from a later release. Upgrade nla-megatron.")
            lora = Lora(values["rank"], values["alpha"], values["layers"])
            return cls(lora, values["base"], values["base_checksum"])
        except KeyError as error:
            raise InputError(f"{file} lacks {error}.") from None

    def save(self, root: Path) -> None:
        values = {
            "format_version": FORMAT_VERSION,
            "base": self.base,
            "base_checksum": self.base_checksum,
            **{name: getattr(self.lora, name) for name in ("rank", "alpha", "layers")},
        }
        with atomic_file(root / FILE) as scratch:
            scratch.write_text(json.dumps(values, indent=1))


def record_adapters(record: LoraRecord | None, root: Path) -> None:
    """Say what the coming checkpoint holds. A run that was killed may have said otherwise."""
    if record:
        record.save(root)
        keep(Path(record.base))  # which may be a checkpoint of a run that goes on
    else:
        (root / FILE).unlink(missing_ok=True)


class LoraCheckpoint:
    def __init__(self, iteration: Path, record: LoraRecord) -> None:
        self._iteration, self._lora = iteration, record.lora
        self.base: str | None = record.base
        self.base_checksum: str | None = record.base_checksum
        self.sidecar = sidecar = find_sidecar(iteration)
        self.last_block = sidecar.deepest_layer if sidecar and sidecar.role == "ar" else None

    def read(self, architecture: Architecture) -> Adapter:
        lora, weights, tensors = self._lora, WeightMap(architecture), self._tensors(architecture)
        head, pairs = tensors.pop(OUTPUT) if architecture.has_value_head else None, {}
        for block in range(architecture.blocks):
            for path, parts in lora.layers.items():
                key = f"{ADAPTERS}.{adapter_name(block, path)}"
                if f"{key}.a" in tensors:  # a block of experts has none on its MLP
                    name = f"decoder.layers.{block}.{path}.weight"
                    stacked = iter(tensors.pop(f"{key}.a").split(lora.rank))
                    rows = weights.split_rows(name, tensors.pop(f"{key}.b"))
                    for part, tensor, b in zip(parts, weights.names[name], rows, strict=True):
                        if part:
                            pairs[layer_of(tensor)] = Pair(next(stacked), b, lora.scale)
        if tensors or not pairs:
            odd = min(tensors, default="no adapter")
            raise InputError(f"{self._iteration} holds {odd}, against its {FILE} and its sidecar.")
        return Adapter(self._iteration, pairs, head)

    def _tensors(self, architecture: Architecture) -> dict[str, Tensor]:
        """Read them whole, with no need of ranks."""
        prepare_machine()  # the metadata is pickled with Megatron's classes
        from torch.distributed import checkpoint

        entries = checkpoint.FileSystemReader(self._iteration).read_metadata().state_dict_metadata
        tensors = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in entries.items()
            if isinstance(entry, checkpoint.TensorStorageMetadata)
            and (key == OUTPUT or is_trained(key, architecture))
        }
        with warnings.catch_warnings(action="ignore"):  # that it loads in one process
            checkpoint.load(tensors, checkpoint_id=self._iteration, no_dist=True)
        return tensors
