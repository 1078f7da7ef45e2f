"""The sidecar: what a data file or a checkpoint records about its vectors, marker and prompts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from nla_megatron.injection.plan import Mode
from nla_megatron.injection.sites import Marker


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
        return replace(self, **{name: getattr(other, name) for name in gaps})
