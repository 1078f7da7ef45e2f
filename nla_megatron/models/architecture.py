"""A model's shape, as Megatron's flags."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from nla_megatron.errors import InputError
from nla_megatron.models.families import FAMILIES, Family, Flags
from nla_megatron.models.options import Options

_FLAGS_BY_BLOCK = "hybrid_layer_pattern moe_layer_freq no_rope_freq window_attn_skip_freq".split()
"""Each may list a value for every block."""


@dataclass(frozen=True)
class Architecture:
    flags: Flags
    """Megatron's flags. Those that start with `nla_` say what it has no flag for."""
    family: Family | None = None
    """None for a Megatron checkpoint that did not start from Hugging Face weights."""

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        if (kind := config.get("model_type")) not in FAMILIES:
            raise InputError(
                f"the architecture {kind!r} is not supported. These are: {', '.join(FAMILIES)}."
            )
        options, family = Options(config), FAMILIES[kind]
        flags = family.flags(options) | {
            "vocab_size": options["vocab_size"],
            "untie_embeddings_and_output_weights": not options["tie_word_embeddings"],
        }
        if "is_causal" in config:  # the one option that changes a model by being off
            options.one_of("is_causal", True)
        options.refuse_the_rest()
        return cls(flags, family.gated if family.gated and flags["gated_linear_unit"] else family)

    @property
    def width(self) -> int:
        return self.flags["hidden_size"]

    @property
    def blocks(self) -> int:
        """The blocks that can be injected into: an encoder-decoder's are its encoder's."""
        return self.flags["num_layers"]

    @property
    def vocab_size(self) -> int:
        return self.flags["vocab_size"]

    @property
    def has_value_head(self) -> bool:
        return self.flags.get("nla_value_head", False)

    @property
    def is_encoder_decoder(self) -> bool:
        return self.flags.get("decoder_num_layers") is not None

    def up_to(self, layer: int) -> Self:
        """Return blocks 0 to `layer`, with a value head in place of the final norm and LM head."""
        if self.is_encoder_decoder:
            raise InputError(
                "an encoder-decoder can only be a verbalizer. Extract and reconstruct with a "
                "decoder-only model."
            )
        if not 0 <= layer < self.blocks:
            raise InputError(
                f"layer {layer} is not one of this model's blocks, 0 to {self.blocks - 1}. "
                "Set --nla-extract-layer to one of them."
            )
        cut = {
            name: value[: layer + 1]
            for name in _FLAGS_BY_BLOCK
            if isinstance(value := self.flags.get(name), list | str)
        }
        head = {"nla_value_head": True, "untie_embeddings_and_output_weights": True}
        return replace(self, flags=self.flags | cut | head | {"num_layers": layer + 1})
