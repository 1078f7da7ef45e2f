"""What a Hugging Face folder holds: its config, and its tensors one at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nla_megatron.console import silenced
from nla_megatron.errors import InputError
from nla_megatron.models.families import FAMILIES
from nla_megatron.weights.weight_map import LM_HEAD, VALUE_HEAD

if TYPE_CHECKING:
    import transformers

type PreTrainedConfig = transformers.PreTrainedConfig

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
VALUE_HEAD_FILE = "value_head.safetensors"

_BASE_PREFIX = re.compile(r"^((model|transformer|language_model)\.)*")
_EXPERT = re.compile(r"(?<=\.experts\.)(\d+)\.(gate|up|down)_proj\.weight$")
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "shared.weight")


class StoredTensors:
    """A folder's tensors, by their names without the base model's prefix."""

    def __init__(self, folder: Path, *, tied: bool = False) -> None:
        self.folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        for file in _weight_files(folder):
            with open_tensors(file) as tensors:
                self._places |= {without_base_prefix(key): (file, key) for key in tensors.keys()}  # noqa: SIM118
        if (folder / VALUE_HEAD_FILE).is_file():
            self._places[VALUE_HEAD] = (folder / VALUE_HEAD_FILE, "weight")
        # Of a tensor with several names, safetensors keeps any one.
        for alias in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
            if alias in self._places:
                self._places.setdefault("shared.weight", self._places[alias])
        if tied and LM_HEAD in self._places:
            self._places = dict.fromkeys(_EMBEDDINGS, self._places[LM_HEAD]) | self._places
        for name in filter(self._places.__contains__, _EMBEDDINGS if tied else ()):
            self._places.setdefault(LM_HEAD, self._places[name])  # an adapter may untie them

    def __contains__(self, name: str) -> bool:
        return name in self._places or _stack_of(name) in self._places

    def __getitem__(self, name: str) -> Tensor:
        """Return a tensor that is mapped from its file, and read only where it is used."""
        if name not in self:
            raise InputError(f"{self.folder} lacks the tensor {name}, which its config calls for.")
        if name not in self._places:
            return _expert_in(self[_stack_of(name)], name)
        file, key = self._places[name]
        with open_tensors(file) as tensors:
            return tensors.get_tensor(key)


def without_base_prefix(name: str) -> str:
    return _BASE_PREFIX.sub("", name)


def _stack_of(name: str) -> str:
    """Return an expert's name where a block's are one tensor, as transformers 5 may save them."""
    return _EXPERT.sub(lambda found: "down_proj" if found[2] == "down" else "gate_up_proj", name)


def _expert_in(stack: Tensor, name: str) -> Tensor:
    [(number, part)] = _EXPERT.findall(name)
    if int(number) >= len(stack):
        raise InputError(f"the config calls for {name}, but only {len(stack)} experts are stored.")
    expert = stack[int(number)]
    return expert if part == "down" else expert.chunk(2)[part == "up"]


def with_experts_stacked(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The reverse of `_expert_in`. The parts of one stack must come one after another."""
    for stack, parts in groupby(tensors, lambda item: _stack_of(item[0])):
        experts = defaultdict(list)
        for name, tensor in parts:
            if found := _EXPERT.search(name):
                experts[int(found[1])].append(tensor)
            else:
                yield name, tensor
        if experts:
            yield stack, torch.stack([torch.cat(experts[number]) for number in sorted(experts)])


def read_tensors(folder: Path) -> StoredTensors:
    return StoredTensors(folder, tied=read_config(folder).tie_word_embeddings)


def read_config(folder: Path) -> PreTrainedConfig:
    """Return the text model's config, with transformers' defaults filled in."""
    with silenced():  # in a notebook, its progress bars ask for ipywidgets
        from transformers import CONFIG_MAPPING

    values = read_json(file := folder / "config.json")
    if values.get("quantization_config"):
        raise InputError(
            f"{file}: the option quantization_config is not supported. Use the full weights."
        )
    if (kind := str(values.get("model_type"))) not in CONFIG_MAPPING:
        raise InputError(f"{file}: the architecture {kind!r} is not supported.")
    try:
        config: PreTrainedConfig = CONFIG_MAPPING[kind].from_dict(dict(values))
    except Exception as error:  # transformers' validators share no base class
        raise InputError(f"cannot read {file}: {error}") from None
    for family in FAMILIES.values():
        if kind in family.multimodal:
            config = config.text_config
            config.architectures = [family.multimodal[kind]]
    # T5's config always claims a tied head. The file and the weights know better.
    tied = values.get("tie_word_embeddings", getattr(config, "tie_word_embeddings", False))
    config.tie_word_embeddings = bool(tied) and not has_own_head(folder)
    return config


def has_weights(folder: Path) -> bool:
    return (folder / "config.json").is_file() and _entry_file(folder).is_file()


def has_tokenizer(folder: Path) -> bool:
    return any(
        map(
            Path.is_file,
            [*folder.glob("tokenizer*"), *folder.glob("vocab.*"), folder / "tekken.json"],
        )
    )


def has_own_head(folder: Path) -> bool:
    """Whether an LM head that differs from the embedding is stored. transformers then uses it."""
    if not has_weights(folder):
        return False
    stored = StoredTensors(folder)
    return LM_HEAD in stored and any(
        name in stored and not torch.equal(stored[name], stored[LM_HEAD]) for name in _EMBEDDINGS
    )


def _entry_file(folder: Path) -> Path:
    """Return the weights, or the index of their shards, that transformers would open."""
    config = folder / "config.json"
    if (name := read_json(config).get("transformers_weights")) is None:
        # Saving over a sharded model can leave its index behind, so the one file comes first.
        is_sharded = (folder / INDEX_FILE).is_file() and not (folder / WEIGHTS_FILE).is_file()
        return folder / (INDEX_FILE if is_sharded else WEIGHTS_FILE)
    is_safetensors = str(name).endswith((".safetensors", ".safetensors.index.json"))
    if not is_safetensors or Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(
            f"{config}: transformers_weights is {name!r}. It must name a .safetensors file, or a "
            ".safetensors.index.json, inside the model's folder."
        )
    return folder / name


def _weight_files(folder: Path) -> list[Path]:
    if (entry := _entry_file(folder)).suffix != ".json":
        return [entry]
    homes = read_json(entry).get("weight_map", {})
    return [folder / name for name in sorted(set(homes.values()))]


def read_json(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes(), object_pairs_hook=_without_conflicts)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"cannot read {file}: it must hold one JSON object.")
    return values


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"it gives {key!r} twice. Keep one.")
        values[key] = value
    return values


def open_tensors(file: Path) -> Any:
    try:
        file.open("rb").close()  # whatever is wrong, safetensors says that there is no such file
        return safe_open(file, "pt")
    except PermissionError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from None
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot read {file} ({error}). Download it again, or save the model as safetensors: "
            "pickled weights are never read."
        ) from None


def save_tensors(tensors: dict[str, Tensor], file: Path, **header: str) -> None:
    """Write a file whose permissions follow the umask. safetensors lets only its owner read it."""
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, {"format": "pt"} | header)
    file.chmod(mode)
