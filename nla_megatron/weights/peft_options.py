"""What the options in PEFT's `adapter_config.json` mean for each layer."""

import math
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from nla_megatron.weights.hugging_face_folder import without_base_prefix

_HARMLESS = """auto_mapping ensure_weight_tying eva_config fan_in_fan_out inference_mode
layers_pattern lora_dropout megatron_config megatron_core peft_version qalora_group_size
runtime_config""".split()
"""On or off, none of these changes what a saved adapter computes."""

type Names = str | list[str] | None
"""One regular expression for a whole name, or a list of names' endings."""


class PeftOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"] | None = None
    bias: Literal["none"] = "none"
    # The other ways to start an adapter also change its base.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = Field(default=8, allow_inf_nan=False)
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: Names = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    exclude_modules: Names = None
    layers_to_transform: int | list[int] | None = None

    @property
    def unsupported(self) -> list[str]:
        """Return the other options that are on, later releases' among them."""
        others = self.model_extra or {}
        return [name for name, value in others.items() if value and name not in _HARMLESS]

    def rank(self, layer: str) -> int:
        return _by_pattern(self.rank_pattern, layer, self.r)

    def scale(self, layer: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, layer, self.lora_alpha), self.rank(layer)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def saves_whole(self, tensor: str) -> bool:
        """Whether this tensor is in one of `modules_to_save`."""
        modules = (without_base_prefix(module) for module in self.modules_to_save or ())
        return any(f".{module}." in f".{tensor}" for module in modules)

    def targets(self, layer: str) -> bool:
        """Whether PEFT gives an adapter to this linear layer of a block."""
        targets, blocks = self.target_modules, self.layers_to_transform
        if is_among(layer, self.exclude_modules):
            return False
        if isinstance(targets, list) and layer not in targets and blocks not in (None, []):
            block = int(next(filter(str.isdigit, layer.split("."))))
            if block not in (blocks if isinstance(blocks, list) else [blocks]):
                return False
        return targets == "all-linear" or is_among(layer, targets)


def is_among(name: str, names: Names) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, name))
    return any(f".{name}".endswith(f".{ending}") for ending in names or ())


def _by_pattern(values: dict[str, Any] | None, layer: str, default: Any) -> Any:
    found = (v for key, v in (values or {}).items() if re.fullmatch(rf"(.*\.)?({key})", layer))
    return next(found, default)
