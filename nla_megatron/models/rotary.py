"""A Hugging Face config's rotary positions, as Megatron's flags."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nla_megatron.errors import InputError
from nla_megatron.models.config_options import Options


def with_rope(
    flags: dict[str, Any],
    parameters: Mapping[str, Any],
    kinds: Sequence[str] = ("default", "linear", "llama3", "yarn"),
) -> dict[str, Any]:
    """Return a model's `flags` with those of its `rope_parameters`."""
    rope = Options(parameters, "rope_parameters.")
    kind = rope.one_of("rope_type", *kinds)
    rope.one_of("partial_rotary_factor", None, 1)
    flags = flags | {"position_embedding_type": "rope", "rotary_base": rope["rope_theta"]}
    if kind == "linear":
        flags["rotary_seq_len_interpolation_factor"] = rope["factor"]
    if kind == "llama3":
        flags |= {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
        rope.one_of("low_freq_factor", 1)
        rope.one_of("high_freq_factor", 4)
        rope.one_of("original_max_position_embeddings", 8192)
    if kind == "yarn":
        flags |= _yarn(rope, flags)
    rope.refuse_the_rest(but=["type", "finetuned"])
    return flags


def _yarn(rope: Options, flags: Mapping[str, Any]) -> dict[str, Any]:
    positions, trained_on = (
        flags["max_position_embeddings"],
        rope["original_max_position_embeddings"],
    )
    if (factor := rope["factor"]) is None:
        factor = positions / trained_on
    if not isinstance(factor, int | float) or factor <= 0:
        raise InputError(f"YaRN's factor must be a positive number, not {factor!r}.")
    # YaRN lengthens queries and keys alike, which is to scale the scores. Done there, it holds
    # for any attention_factor, and the rotation stays the plain one that fused kernels know.
    scale = flags.get("softmax_scale", flags["kv_channels"] ** -0.5)
    return {
        "position_embedding_type": "yarn",
        "max_position_embeddings": max(positions, int(factor * trained_on)),
        "rotary_scaling_factor": float(factor),
        "yarn_original_max_position_embeddings": trained_on,
        "yarn_beta_fast": rope["beta_fast"] or 32.0,
        "yarn_beta_slow": rope["beta_slow"] or 1.0,
        "yarn_correction_range_round_to_int": rope["truncate"] is not False,
        "softmax_scale": scale * _attention_factor(rope, factor) ** 2,
        # Megatron's own factor is a ratio of these two's.
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }


def _attention_factor(rope: Options, factor: float) -> float:
    given, above, below = rope["attention_factor"], rope["mscale"], rope["mscale_all_dim"]
    if given is not None:
        return given
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
