"""What a model is: Megatron's flags, and the few traits that it has no flag for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from nla_megatron.errors import InputError
from nla_megatron.models.config_options import Options
from nla_megatron.models.families import FAMILIES, llama, t5
from nla_megatron.models.family import Family, Flags
from nla_megatron.models.shape_flags import shape_flags

_FLAGS_BY_BLOCK = """hybrid_layer_pattern linear_attention_freq moe_layer_freq no_rope_freq
window_attn_skip_freq""".split()
"""Each may list a value for every block."""

_UNGATED_LLAMA = replace(
    llama.FAMILY, block=llama.BLOCK | {"mlp.linear_fc1.weight": "mlp.up_proj.weight"}
)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Among flags, in a family's table or a checkpoint, each is named with `nla_` in front."""

    value_head: bool = False
    tanh_gelu: bool = False
    relu: bool = False
    embedding_scale: float | None = None
    output_scale: float | None = None
    logit_cap: float | None = None
    layers: str | None = None
    """The family whose `edit_block` and `edit_model` the model needs, by its `model_type`."""
    layer_options: Mapping[str, Any] = field(default_factory=dict)
    last_block_with_keys: int | None = None
    """Set where the blocks after it read earlier blocks' keys and values."""
    start_token_id: int | None = None
    end_token_ids: Sequence[int] | None = None

    @classmethod
    def among(cls, flags: Flags) -> Self:
        names = {each.name: f"nla_{each.name}" for each in fields(cls)}
        return cls(**{name: flags[flag] for name, flag in names.items() if flag in flags})

    def as_flags(self) -> Flags:
        """Return those that the model has."""
        plain = vars(Traits())
        return {f"nla_{name}": value for name, value in vars(self).items() if value != plain[name]}


@dataclass(frozen=True)
class Architecture:
    flags: Flags
    traits: Traits = Traits()
    family: Family | None = None
    """None for a Megatron checkpoint that did not start from Hugging Face weights."""

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        if (kind := config.get("model_type")) not in FAMILIES:
            raise InputError(
                f"the architecture {kind!r} is not supported. These are: {', '.join(FAMILIES)}."
            )
        family = FAMILIES[kind]
        options = Options({name: config[name] for name in config if name not in family.ignored})
        table = family.flags(options) | {
            "vocab_size": options["vocab_size"],
            "untie_embeddings_and_output_weights": not options["tie_word_embeddings"],
        }
        if family.edit_block or family.edit_model:
            table["nla_layers"] = kind
        if "is_causal" in config:  # the one option that changes a model by being off
            options.one_of("is_causal", True)
        options.refuse_the_rest()
        flags = {name: value for name, value in table.items() if not name.startswith("nla_")}
        family = family.gated if family.gated and flags["gated_linear_unit"] else family
        return cls(flags, Traits.among(table), family)

    @classmethod
    def of_run(cls, flags: Flags) -> Self:
        """Return the model that all the `flags` of a training run describe."""
        # The first releases recorded Gemma's layers in these two flags.
        if base := flags.get("nla_gemma_sliding_rotary_base"):
            options = {"sliding_rotary_base": base}
            flags = flags | {"nla_layers": "gemma3_text", "nla_layer_options": options}
        elif flags.get("nla_branch_norms"):
            flags = flags | {"nla_layers": "gemma2"}
        return cls(shape_flags(flags), Traits.among(flags))

    @property
    def all_flags(self) -> Flags:
        return self.flags | self.traits.as_flags()

    @property
    def width(self) -> int:
        return self.flags["hidden_size"]

    @property
    def blocks(self) -> int:
        """The blocks that can be injected into: an encoder-decoder's are its encoder's."""
        return self.flags["num_layers"]

    @property
    def last_mixing_block(self) -> int:
        """The last block through whose input one token can reach the next."""
        if self.traits.last_block_with_keys is not None:
            return min(self.traits.last_block_with_keys, self.blocks - 1)
        kinds = (self.flags.get("hybrid_layer_pattern") or "*" * self.blocks).replace("|", "")
        return len(kinds.rstrip("-E")) - 1  # an MLP or experts alone

    @property
    def vocab_size(self) -> int:
        return self.flags["vocab_size"]

    @property
    def positions(self) -> int:
        return self.flags["max_position_embeddings"]

    @property
    def has_value_head(self) -> bool:
        return self.traits.value_head

    @property
    def is_encoder_decoder(self) -> bool:
        return self.flags.get("decoder_num_layers") is not None

    @property
    def is_gated(self) -> bool:
        return any(map(self.flags.get, ("gated_linear_unit", "swiglu", "quick_geglu")))

    @property
    def naming(self) -> Family:
        """The family whose names an adapter's layers go by."""
        return self.family or (llama.FAMILY if self.is_gated else _UNGATED_LLAMA)

    @property
    def refuses(self) -> Mapping[str, str]:
        """See `Family.refuses`."""
        return t5.REFUSES if self.is_encoder_decoder else self.naming.refuses

    def require(self, *uses: str, model: str = "the model") -> None:
        """Raise `InputError` if the model cannot do one of `uses`."""
        for use in filter(self.refuses.__contains__, uses):
            raise InputError(self.refuses[use].format(model=model))

    def up_to(self, layer: int) -> Self:
        """Return blocks 0 to `layer`, with a value head in place of the final norm and LM head."""
        self.require("extract")
        if not 0 <= layer < self.blocks:
            raise InputError(
                f"layer {layer} is not one of this model's blocks, 0 to {self.blocks - 1}. "
                "Set --nla-extract-layer to one of them."
            )
        cut: Flags = {
            name: value[: layer + 1]
            for name in _FLAGS_BY_BLOCK
            if isinstance(value := self.flags.get(name), list | str)
        }
        cut |= {"num_layers": layer + 1, "untie_embeddings_and_output_weights": True}
        return replace(self, flags=self.flags | cut, traits=replace(self.traits, value_head=True))
