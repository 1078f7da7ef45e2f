"""Reading the folder of a PEFT adapter. Each tensor in it is used, or refused."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.weights.adapter import Adapter, Pair
from nla_megatron.weights.hugging_face_folder import (
    VALUE_HEAD_FILE,
    open_tensors,
    read_json,
    without_base_prefix,
)
from nla_megatron.weights.peft_options import PeftOptions, is_among
from nla_megatron.weights.weight_map import WeightMap

CONFIG_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_CHECKSUM = "nla_base_checksum"
"""In the tensor file's header, because PEFT warns of any new key in its config."""

_FACTOR = re.compile(r"(?:base_model\.model|backbone)\.(.+)\.lora_([AB])(?:\.default)?\.weight")
_VISION = re.compile(r"(vision_tower|multi_modal_projector)\.")


class PeftFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._options = options = checked_options(
            read_json(folder / CONFIG_FILE), folder / CONFIG_FILE
        )
        base, revision = options.base_model_name_or_path, options.revision
        self.base = f"{base}@{revision}" if base and revision else base
        with open_tensors(folder / TENSORS_FILE) as file:
            self.base_checksum = (file.metadata() or {}).get(BASE_CHECKSUM)
        self.sidecar, self.last_block = nearest_sidecar(folder), None
        if (folder / VALUE_HEAD_FILE).is_file():
            if self.sidecar is None or self.sidecar.extract_layer is None:
                raise InputError(f"{folder} has a value head, but no sidecar that names its block.")
            self.last_block = self.sidecar.extract_layer

    def read(self, architecture: Architecture) -> Adapter:
        file, head = self._folder / TENSORS_FILE, None
        if self.last_block is not None:
            head = read_all(self._folder / VALUE_HEAD_FILE).get("weight")
            if head is None:
                raise InputError(f"{self._folder / VALUE_HEAD_FILE} lacks the tensor weight.")
        pairs = read_pairs(read_all(file), self._options, architecture, file)
        return Adapter(self._folder, pairs, head)


def checked_options(values: dict[str, Any], file: Path) -> PeftOptions:
    try:
        options = PeftOptions(**values)
        options.targets("layers.0"), options.scale("layers.0")
    except ValidationError as error:
        name, cause = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
        raise InputError(
            f"{file}: {name} is {values.get(str(name))!r}, which is not supported. {cause}."
        ) from None
    except re.error as error:
        raise InputError(f"{file}: {error.pattern!r} is no regular expression: {error}.") from None
    if options.unsupported:
        raise InputError(
            f"{file}: the option {options.unsupported[0]} is not supported. Merge the adapter "
            "with PEFT, and name the result."
        )
    return options


def nearest_sidecar(folder: Path) -> Sidecar | None:
    """EasyNLA gives an adapter its data's sidecar, which an RL run keeps above its iterations."""
    iteration = folder.resolve().parent if folder.resolve().name == "critic" else folder.resolve()
    sidecar = find_sidecar(folder)
    if sidecar is None and iteration.name.startswith("iter_"):
        sidecar = find_sidecar(iteration.parent)
    return as_easy_nla_reads(sidecar)


def as_easy_nla_reads(sidecar: Sidecar | None) -> Sidecar | None:
    """It alone leaves a dataset's sidecar with an adapter or a value head, and it adds no BOS."""
    if sidecar and sidecar.kind == "dataset" and sidecar.special_tokens is None:
        return replace(sidecar, special_tokens=False)
    return sidecar


def is_routed(layer: str) -> bool:
    """Whether this is an expert's or a router, which PEFT targets by other rules."""
    return ".experts." in layer or layer.endswith(".gate")


def read_all(file: Path) -> dict[str, Tensor]:
    with open_tensors(file) as tensors:
        return {key: tensors.get_tensor(key) for key in tensors.keys()}  # noqa: SIM118


def read_pairs(
    tensors: dict[str, Tensor], options: PeftOptions, architecture: Architecture, file: Path
) -> dict[str, Pair]:
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (found := _FACTOR.fullmatch(key)) or tensor.ndim != 2 or "lm_head" in key:
            raise InputError(
                f"{file} holds {key}. Only adapters on the blocks' linear layers are supported."
            )
        factors[found[1]][found[2]] = tensor

    pairs, prefix = {}, ""
    for layer, both in factors.items():
        if len(both) < 2:
            raise InputError(f"{file} lacks {layer}.lora_{'B' if 'A' in both else 'A'}.weight.")
        name = without_base_prefix(layer)
        if _VISION.match(name):  # text never reaches these layers, so training on it left them
            if both["B"].any():
                raise InputError(f"{file} changes {layer}, and only the text model is supported.")
            continue
        prefix = layer.removesuffix(name)
        for part, pair in _pairs_of(layer, both["A"], both["B"], options, architecture, file):
            pairs[part.removeprefix(prefix)] = pair
    if not pairs:
        raise InputError(f"{file} holds no adapter of the text model.")

    for name in WeightMap(architecture).linear_layers():
        if name not in pairs and not is_routed(name) and options.targets(prefix + name):
            raise InputError(
                f"{file} lacks {prefix}{name}.lora_A.weight, which its config calls for. Is it "
                "for a model with fewer blocks? Name its base with --nla-adapter-base."
            )
    return pairs


def _pairs_of(
    layer: str, a: Tensor, b: Tensor, options: PeftOptions, architecture: Architecture, file: Path
) -> Iterator[tuple[str, Pair]]:
    """Yield one layer's pair, or each expert's where transformers keeps them as one tensor."""
    stack = layer.removesuffix(".base_layer")
    tensors = ("gate_up_proj", "down_proj") if stack.endswith(".experts") else ("weight",)
    targeted = [t for t in tensors if is_among(f"{stack}.{t}", options.target_parameters)]
    # With an adapter on both of the experts' tensors, the second one wraps the first.
    tensor = targeted[-1 if layer == stack else 0] if targeted else None
    key = f"{stack}.{tensor}" if tensor else layer
    experts = architecture.flags.get("num_experts") if tensor not in (None, "weight") else None
    rank, scale = options.rank(key), options.scale(key)
    if not len(a) == b.shape[1] == rank * (experts or 1):
        raise InputError(
            f"{file}: {layer} has an A of {list(a.shape)} and a B of {list(b.shape)}, but its "
            f"config gives it rank {rank}."
        )
    if not experts:
        yield layer, Pair(a, b, scale)
        return
    parts = ("gate_proj", "up_proj") if tensor == "gate_up_proj" else ("down_proj",)
    for number, own_a in enumerate(a.chunk(experts)):
        for part, own_b in zip(parts, b[:, number::experts].chunk(len(parts)), strict=True):
            yield f"{stack}.{number}.{part}", Pair(own_a, own_b, scale)
