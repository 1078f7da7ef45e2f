"""The folders in which EasyNLA saves a reconstructor that it trained with LoRA."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nla_megatron.console import say
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.weights.adapter import Adapter
from nla_megatron.weights.hugging_face_folder import StoredTensors, has_weights, read_json
from nla_megatron.weights.peft_folder import checked_options, nearest_sidecar, read_all, read_pairs
from nla_megatron.weights.weight_map import VALUE_HEAD

META_FILE, TENSORS_FILE = "ar_meta.json", "ar_lora_value_head.safetensors"


class EasyNlaReconstructor:
    base_checksum: str | None = None
    sidecar: Sidecar | None
    last_block: int | None

    def __init__(self, folder: Path) -> None:
        self._folder, meta = folder, read_json(file := folder / META_FILE)
        names = {"r": "lora_r", "lora_alpha": "lora_alpha", "target_modules": "target_modules"}
        if missing := [key for key in (*names.values(), "ar_num_layers") if key not in meta]:
            raise InputError(f"{file} lacks {missing[0]}.")
        if not isinstance(blocks := meta["ar_num_layers"], int):
            raise InputError(f"{file}: ar_num_layers is {blocks!r}, and must be a whole number.")
        if meta.get("quant") not in (None, "none"):
            raise InputError(
                f"{file}: quant is {meta['quant']!r}. Such an adapter makes up for its base's "
                "rounding, and quantized bases are not supported."
            )
        _refuse_a_kept_norm(meta, file)
        values = {ours: meta[theirs] for ours, theirs in names.items()}
        self._options = checked_options(values | {"peft_type": "LORA", "use_rslora": True}, file)
        self.last_block = blocks - 1
        # After RL, the only sidecar is that of the verbalizer's data.
        self.sidecar = replace(nearest_sidecar(folder) or Sidecar(special_tokens=False), role="ar")
        # It records no base of its own: a reconstructor starts from the model that it reads.
        self.base = self.sidecar.base_model

    def read(self, architecture: Architecture) -> Adapter:
        tensors = read_all(file := self._folder / TENSORS_FILE)
        if (head := tensors.pop(VALUE_HEAD, None)) is None:
            raise InputError(f"{file} lacks the tensor {VALUE_HEAD}.")
        return Adapter(self._folder, read_pairs(tensors, self._options, architecture, file), head)


def check_final_norm(folder: Path, architecture: Architecture) -> None:
    """A merged reconstructor that stores a final norm may have been trained with it."""
    norm = architecture.naming.outer["decoder.final_layernorm.weight"]
    if not has_weights(folder) or norm not in StoredTensors(folder):
        return
    if (file := folder / META_FILE).is_file():
        _refuse_a_kept_norm(read_json(file), file)
    else:
        say(
            f"{folder} holds {norm}, but a reconstructor runs without its final norm. If this "
            "one was trained with it, its scores will be wrong."
        )


def _refuse_a_kept_norm(meta: dict[str, Any], file: Path) -> None:
    if not meta.get("final_norm_stripped"):
        raise InputError(
            f"{file}: final_norm_stripped is not true, and a reconstructor that keeps its "
            "final norm is not supported."
        )
