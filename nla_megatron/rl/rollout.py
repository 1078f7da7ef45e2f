"""One sampled explanation of one vector."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nla_megatron.data.row_readers import LAYER, TEXT
from nla_megatron.prompts.samples import Sample


@dataclass(frozen=True, eq=False)
class Rollout:
    row: dict[str, Any]
    """The data's columns for this vector, such as `detokenized_text_truncated`."""
    sample: Sample
    """The prompt and the ids as they were drawn. Text that is encoded again may give others."""
    log_probs: list[float]
    """The sampler's, for each id that it drew."""
    text: str
    """The whole answer."""
    explanation: str
    """What is inside its tags."""
    is_well_formed: bool
    """It says something, closes its tag and ends. With random cuts, it may be cut off instead."""

    @property
    def vector(self) -> np.ndarray:
        """Raw, `[d]`."""
        return self.sample.vectors[0]

    @property
    def context(self) -> str | None:
        """The subject's text, up to the vector's token."""
        return text if isinstance(text := self.row.get(TEXT), str) else None

    @property
    def layer(self) -> int | None:
        """The subject's block that the vector is from, if the data says."""
        return self.row.get(LAYER)

    @property
    def length(self) -> int:
        """The answer's tokens."""
        return len(self.log_probs)
