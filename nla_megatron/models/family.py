"""What a file in families/ says of a Hugging Face architecture."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from nla_megatron.compat.types import Config, LayerSubmodules, Model
from nla_megatron.models.config_options import Options

type Flags = dict[str, Any]
"""Megatron's flags, under their names in `args`. Those with `nla_` are a model's `Traits`."""

type Names = Mapping[str, str]
"""From Megatron's name for a tensor to Hugging Face's, or to several that Megatron fuses."""

type LayerOptions = Mapping[str, Any]
"""What a family's `flags` returned as `nla_layer_options`."""

TRANSFORMER_ENGINE = "--transformer-impl transformer_engine"


@dataclass(frozen=True)
class Family:
    flags: Callable[[Options], Flags]
    """Reads a config. Any option that is on, and that it does not read, is refused."""
    outer: Names
    """The tensors outside the blocks."""
    block: Names
    """The tensors of an ordinary block."""
    _: KW_ONLY
    ignored: tuple[str, ...] = ()
    """Options in published configs that this family's code in transformers never reads."""

    # How Hugging Face stores it
    blocks: Callable[[Flags], Sequence[Names]] | None = None
    """Returns each block's tensors, if not all blocks have those of `block`."""
    more_outer: Callable[[Flags], Names] = lambda flags: {}
    """Returns the tensors outside the blocks that only some of its models have."""
    linear_shapes: Callable[[Flags], Mapping[str, tuple[int, int]]] = lambda flags: {}
    """Returns the outputs and inputs of the linear layers whose shapes no flag gives, by name."""
    encoder_block: Names = field(default_factory=dict)
    gated: "Family | None" = None
    """Used instead for a config whose MLP is gated, if its tensors then have other names."""
    block_prefix: str = "layers"
    base_prefix: str = "model."
    transposed: bool = False
    """The blocks' matrices are `[in, out]`."""
    stacks_experts: bool = False
    """transformers reads a block's experts only as one tensor, and not one by one."""
    multimodal: Mapping[str, str] = field(default_factory=dict)
    """Each `model_type` that has this as its `text_config`, and the class of its text model."""
    in_version_4: bool = True
    """Whether transformers 4 has it. An export's RoPE is then written in that version's form."""
    export_config: Callable[[dict[str, Any], Flags], None] | None = None
    """Edits the values of an export's config.json, for other versions of transformers."""

    # Layers that Megatron's flags cannot ask for. Import Megatron only inside these functions.
    edit_block: Callable[[LayerSubmodules, Config, int, LayerOptions], None] | None = None
    """Changes the spec of each block, given its number from 0, before the model is built."""
    edit_model: Callable[[Model, Flags], None] | None = None
    """Changes a pipeline stage that was just built. `nla_layer_options` can carry its settings."""

    # What it can do
    refuses: Mapping[str, str] = field(default_factory=dict)
    """What to tell a user who asks for something that the family cannot do.

    A key is a use (`extract`, `train`, `rl`, `serve`), or a layout's flag as in `layout_flags`.
    """
