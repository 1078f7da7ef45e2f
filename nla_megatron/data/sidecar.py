"""The sidecar: what a data file or a checkpoint records about its vectors, marker and prompts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from nla_megatron.errors import InputError
from nla_megatron.injection.plan import Mode
from nla_megatron.injection.sites import Marker

LAYER_FIELD = re.compile(r"(?<!\{)\{layer(?::(0?\d*d?))?\}")
"""In a template: `{layer}`, or with a format, as `{layer:02d}`."""


@dataclass(frozen=True)
class Sidecar:
    """None means "not recorded", so a sidecar can also stand for a few command-line flags."""

    kind: Literal["dataset", "model"] | None = None
    role: Literal["av", "ar"] | None = None
    stage: str | None = None
    d_model: int | None = None
    extract_layer: int | None = None
    """K: the vectors are the output of block K, 0-based."""
    injection_scale: float | None = None
    scale_is_set: bool = False
    """Tells a recorded `raw` from an absent scale: `injection_scale` is None for both."""
    mse_scale: float | None = None
    mse_is_raw: bool = False
    """Tells a recorded `raw` from an absent `mse_scale`, which is saved and loaded as √d."""
    marker: Marker | None = None
    injection_char: str | None = None
    critic_suffix_ids: tuple[int, ...] | None = None
    av_template: str | None = None
    ar_template: str | None = None
    base_model: str | None = None
    mode: Mode | None = None
    inject_layer: int | None = None
    fve_baseline: float | None = None
    row_count: int | None = None
    provenance: Mapping[str, Any] | None = field(default=None, compare=False)
    """Keys that are kept but not interpreted: `corpus`, `dataset_id`, `created_at` and the like."""
    special_tokens: bool | None = None
    """False where prompts were tokenized without the BOS that the tokenizer would add."""
    thinking: bool | None = None
    """The chat template's `enable_thinking`."""
    layers: tuple[int, ...] | None = None
    """Of a pair for several layers, whose templates have `{layer}`. See `at`."""
    shows_whitespace: bool | None = None
    """True where the labels were made with `extract --show-whitespace`."""

    def __post_init__(self) -> None:
        if self.injection_scale is not None:
            object.__setattr__(self, "scale_is_set", True)
        if self.mse_scale is not None:
            object.__setattr__(self, "mse_is_raw", False)
        if self.critic_suffix_ids is not None:
            object.__setattr__(self, "critic_suffix_ids", tuple(self.critic_suffix_ids))

    @property
    def adds_special_tokens(self) -> bool:
        return self.special_tokens is not False

    @property
    def template_options(self) -> dict[str, bool]:
        return {} if self.thinking is None else {"enable_thinking": self.thinking}

    @property
    def deepest_layer(self) -> int | None:
        """The last block that a reconstructor needs."""
        return max(self.layers) if self.layers else self.extract_layer

    @property
    def example(self) -> Self:
        """This at one of its layers, to check a prompt with before a layer is named."""
        return self.at(self.layers[0]) if self.layers and self.extract_layer is None else self

    def at(self, layer: int | None) -> Self:
        """Return this for the vectors of one block, which a pair for several must be told."""
        if self.layers is None:
            return self
        if (layer := self.extract_layer if layer is None else layer) not in self.layers:
            told = "and must be told which" if layer is None else f"and not {layer}"
            raise InputError(
                f"this pair reads the blocks {_in_short(self.layers)}, {told}. Name one with "
                "--nla-extract-layer, or in Python with layer=."
            )
        return replace(self, extract_layer=int(layer))

    @property
    def farthest_layer(self) -> int | None:
        """Of a pair's several blocks, the one that is farthest from the block that it was told."""
        if self.layers is None or (told := self.extract_layer) is None:
            return None
        others = (layer for layer in self.layers if layer != told)
        return max(others, key=lambda layer: abs(layer - told), default=None)

    def with_layer(self, template: str) -> str:
        """Write the layer into a template. For any other pair, `{layer}` is only text."""
        if self.layers is None:
            return template
        layer = self.at(None).extract_layer
        return LAYER_FIELD.sub(lambda field: format(layer, field[1] or ""), template)

    def over(self, other: "Sidecar | None") -> Self:
        """Return this sidecar with its gaps filled from `other`."""
        if other is None:
            return self
        gaps = {f.name for f in fields(self) if getattr(self, f.name) is None}
        gaps |= {"scale_is_set", "mse_is_raw"}
        if self.scale_is_set:
            gaps -= {"injection_scale", "scale_is_set"}
        if self.mse_is_raw:
            gaps -= {"mse_scale", "mse_is_raw"}
        # A marker's ids and its text belong together, as do a template and its suffix.
        if self.marker and other.marker and self.marker.token_id != other.marker.token_id:
            gaps.discard("injection_char")
        if self.injection_char and other.injection_char not in (None, self.injection_char):
            gaps.discard("marker")
        if self.ar_template and other.ar_template not in (None, self.ar_template):
            gaps.discard("critic_suffix_ids")
        if self.layers:  # it is told each vector's layer, and takes none from another's record
            gaps.discard("extract_layer")
        if self.av_template and not LAYER_FIELD.search(self.av_template):
            gaps.discard("layers")
        return replace(self, **{name: getattr(other, name) for name in gaps})


def _in_short(layers: tuple[int, ...]) -> str:
    is_a_run = len(layers) > 2 and layers == tuple(range(layers[0], layers[-1] + 1))
    return f"{layers[0]} to {layers[-1]}" if is_a_run else ", ".join(map(str, layers))
