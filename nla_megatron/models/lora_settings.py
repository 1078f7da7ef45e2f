"""Which layers of a model are to be given LoRA adapters, and how large."""

import math
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture

ADAPTERS = "adapters"
"""The child of a model that holds them, and so the start of their names in a checkpoint."""

ALL_LINEAR = "all-linear"
LINEAR_LAYERS = (
    "self_attention.linear_qkv",
    "self_attention.linear_q",
    "self_attention.linear_k",
    "self_attention.linear_v",
    "self_attention.linear_proj",
    "self_attention.in_proj",
    "self_attention.out_proj",
    "mlp.linear_fc1",
    "mlp.linear_fc2",
)


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    layers: dict[str, list[str | None]]
    """Each adapted layer of a block, with the Hugging Face layers that Megatron fuses in it.

    None stands for one of those that takes no adapter.
    """
    seed: int = field(default=0, compare=False)

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        rank: int | None,
        alpha: float | None = None,
        targets: Sequence[str] | None = None,
        seed: int = 0,
    ) -> Self | None:
        """Take the three LoRA flags. Return None if none of them is given."""
        if rank is None:
            if alpha is not None or targets:
                raise InputError("--nla-lora-alpha and --nla-lora-targets need --nla-lora-rank.")
            return None
        alpha = 2.0 * rank if alpha is None else alpha
        for name, value in (("rank", rank), ("alpha", alpha)):
            if not 0 < value < math.inf:
                raise InputError(f"--nla-lora-{name} is {value}, and must be above 0.")
        if rank > architecture.width:
            raise InputError(
                f"--nla-lora-rank {rank} is more than the model's width, {architecture.width}. "
                "Lower it, or drop it to train all weights."
            )
        return cls(rank, alpha, _targeted(architecture, targets or [ALL_LINEAR]), seed)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def targets(self) -> list[str]:
        return [name for fused in self.layers.values() for name in fused if name]

    def __str__(self) -> str:
        names = dict.fromkeys(name.rpartition(".")[2] for name in self.targets)
        return f"adapters of rank {self.rank} and alpha {self.alpha:g} on {', '.join(names)}"


def adapter_name(block: int, path: str) -> str:
    """Return the name, among a model's `ADAPTERS`, of the one on a block's linear layer."""
    return f"{block}_{path.rpartition('.')[2]}"


def is_trained(name: str, architecture: Architecture) -> bool:
    """Whether LoRA changes this tensor of a model: an adapter's, or the value head."""
    is_head = architecture.has_value_head and name == "output_layer.weight"
    return is_head or name.startswith(f"{ADAPTERS}.")


def _targeted(architecture: Architecture, targets: Sequence[str]) -> dict[str, list[str | None]]:
    family, flags = architecture.naming, architecture.all_flags
    sparse = flags.get("num_experts") and flags.get("moe_layer_freq", 1)
    if family.blocks:
        blocks = family.blocks(flags)
        has_dense_mlp = any("mlp.linear_fc1.weight" in block for block in blocks)
    else:
        blocks, has_dense_mlp = [], not (all(sparse) if isinstance(sparse, list) else sparse == 1)
    table = ChainMap(*map(dict, [family.block, *blocks]))
    fused = {
        layer: [name.removesuffix(".weight") for name in table[f"{layer}.weight"].split()]
        for layer in LINEAR_LAYERS
        if f"{layer}.weight" in table and (has_dense_mlp or not layer.startswith("mlp."))
    }
    names = [name for parts in fused.values() for name in parts]
    chosen: set[str] = set()
    for target in (word for text in targets for word in text.replace(",", " ").split()):
        found = [n for n in names if target == ALL_LINEAR or f".{n}".endswith(f".{target}")]
        if not found:
            raise InputError(
                f"--nla-lora-targets: {target!r} is not one of this model's {', '.join(names)}."
                + " Experts take no adapters in training." * bool(sparse)
            )
        chosen.update(found)
    if not chosen:
        raise InputError(f"--nla-lora-targets is empty. Name some of {', '.join(names)}.")
    return {
        layer: [name if name in chosen else None for name in parts]
        for layer, parts in fused.items()
        if chosen.intersection(parts)
    }
