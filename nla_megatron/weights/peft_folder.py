"""Reading the folder of a PEFT adapter. Each tensor in it is used, or refused."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from nla_megatron.data.hub import is_local
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.weights.adapter import MERGE_IT, Adapter, Pair
from nla_megatron.weights.hugging_face_folder import (
    VALUE_HEAD_FILE,
    open_tensors,
    read_json,
    without_base_prefix,
)
from nla_megatron.weights.peft_options import PeftOptions, is_among
from nla_megatron.weights.weight_map import WeightMap, layer_of

CONFIG_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_CHECKSUM = "nla_base_checksum"
"""In the tensor file's header, because PEFT warns of any new key in its config."""

_FACTOR = re.compile(r"(?:base_model\.model|backbone)\.(.+)\.lora_([AB])(?:\.default)?\.weight")
_EMBEDDING_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_embedding_([AB])")
_WHOLE = re.compile(r"base_model\.model\.((?!.*\.lora_).+?)(?:\.base_layer)?\.(weight|bias)")
_VISION = re.compile(
    r"(vision_tower|multi_modal_projector|visual|audio_tower|embed_(vision|audio))\."
)


class PeftFolder:
    def __init__(self, folder: Path, true_base: str | None) -> None:
        """`true_base` is that of a published verbalizer, whose files may name another."""
        self._folder = folder
        self._options = options = checked_options(
            read_json(folder / CONFIG_FILE), folder / CONFIG_FILE
        )
        base, revision = options.base_model_name_or_path, options.revision
        # A folder has no revisions, and Unsloth writes its own name there.
        is_pinned = base and revision not in (None, "", "unsloth") and not is_local(base)
        self.base = f"{base}@{revision}" if is_pinned else base
        with open_tensors(folder / TENSORS_FILE) as file:
            self.base_checksum = (file.metadata() or {}).get(BASE_CHECKSUM)
        self.sidecar, self.last_block = nearest_sidecar(folder), None
        if (folder / VALUE_HEAD_FILE).is_file():
            if self.sidecar is None or self.sidecar.deepest_layer is None:
                raise InputError(f"{folder} has a value head, but no sidecar that names its block.")
            self.last_block = self.sidecar.deepest_layer
        elif true_base:
            self.base = true_base

    def read(self, architecture: Architecture) -> Adapter:
        file, head = self._folder / TENSORS_FILE, None
        if self.last_block is not None:
            head = read_all(self._folder / VALUE_HEAD_FILE).get("weight")
            if head is None:
                raise InputError(f"{self._folder / VALUE_HEAD_FILE} lacks the tensor weight.")
        tensors = read_all(file)
        whole = _take_whole(tensors, self._options, architecture, file)
        pairs = _take_embedding_pairs(tensors, self._options, file)
        pairs |= read_pairs(tensors, self._options, architecture, file, replaced=whole)
        vocabulary = WeightMap(architecture).vocabulary_tensors()
        if architecture.is_encoder_decoder and any(
            name in whole or layer_of(name) in pairs for name in vocabulary
        ):
            raise InputError(f"{file} holds a T5's embedding or LM head. {MERGE_IT}")
        return Adapter(self._folder, pairs, head, whole)


def _take_whole(
    tensors: dict[str, Tensor], options: PeftOptions, architecture: Architecture, file: Path
) -> dict[str, Tensor]:
    """Remove and return `modules_to_save`, and the copies of the embeddings that PEFT saves."""
    whole = {
        without_base_prefix(f"{found[1]}.{found[2]}"): tensors.pop(found[0])
        for found in filter(None, map(_WHOLE.fullmatch, list(tensors)))
    }
    weights = WeightMap(architecture)
    vocabulary = weights.vocabulary_tensors()
    for name in (*vocabulary, *(name for fused in weights.names.values() for name in fused)):
        if options.saves_whole(name) and name not in whole and not architecture.has_value_head:
            raise InputError(f"{file} lacks {name}, which its modules_to_save calls for.")
    if not architecture.flags["untie_embeddings_and_output_weights"]:
        # A saved module gets a tensor of its own. A copy is loaded into the one that both share.
        shared = [name for name in vocabulary if not options.saves_whole(name)]
        for copy in filter(whole.__contains__, shared[:]):
            whole |= dict.fromkeys(shared, whole[copy])
    return whole


def _take_embedding_pairs(
    tensors: dict[str, Tensor], options: PeftOptions, file: Path
) -> dict[str, Pair]:
    """Remove and return an adapter on the embedding, whose factors are a linear layer's, turned."""
    pairs = {}
    for layer in {found[1] for found in filter(None, map(_EMBEDDING_FACTOR.fullmatch, tensors))}:
        a, b = (tensors.pop(f"base_model.model.{layer}.lora_embedding_{x}", None) for x in "AB")
        if a is None or b is None or not len(a) == b.shape[-1] == options.rank(layer):
            raise InputError(f"{file}: {layer} needs an A and a B of rank {options.rank(layer)}.")
        pairs[without_base_prefix(layer)] = Pair(b.T, a.T, options.scale(layer))
    return pairs


def checked_options(values: dict[str, Any], file: Path) -> PeftOptions:
    try:
        options = PeftOptions(**values)
        options.targets("layers.0"), options.scale("layers.0")
    except ValidationError as error:
        name, cause = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
        raise InputError(
            f"{file}: {name} is {values.get(str(name))!r}, which is not supported. {cause}. "
            f"If PEFT loads it: {MERGE_IT}"
        ) from None
    except re.error as error:
        raise InputError(f"{file}: {error.pattern!r} is no regular expression: {error}.") from None
    if options.unsupported:
        raise InputError(
            f"{file}: the option {options.unsupported[0]} is not supported. {MERGE_IT}"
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
    tensors: dict[str, Tensor],
    options: PeftOptions,
    architecture: Architecture,
    file: Path,
    replaced: Collection[str] = (),
) -> dict[str, Pair]:
    """`replaced` names the tensors that the adapter holds whole."""
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (found := _FACTOR.fullmatch(key)) or tensor.ndim != 2:
            raise InputError(f"{file} holds {key}, which is not supported. {MERGE_IT}")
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
        prefix = layer.removesuffix(name) or prefix  # the LM head has none
        for part, pair in _pairs_of(layer, both["A"], both["B"], options, architecture, file):
            pairs[part.removeprefix(prefix)] = pair
    if not pairs and not replaced:
        raise InputError(f"{file} holds no adapter of the text model.")

    for name in WeightMap(architecture).linear_layers:
        is_there = name in pairs or f"{name}.weight" in replaced
        if not is_there and not is_routed(name) and options.targets(prefix + name):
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
