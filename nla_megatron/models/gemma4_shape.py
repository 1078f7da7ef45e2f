"""What differs between the blocks of one Gemma 4. Megatron's flags have one value for them all."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class BlockShape:
    head_width: int
    kv_heads: int
    rotary_base: float
    rotated_share: float
    """The rest of each head does not turn with the position."""
    keys_are_values: bool
    """One projection gives both, before their norms."""
    keys_from: int | None
    """The earlier block whose keys and values it reads, if it has none of its own."""
    mlp_width: int

    def frequencies(self) -> Tensor:
        """Return `[head_width / 2]`: the angle by which each pair of channels turns at a token."""
        pairs = torch.arange(self.head_width // 2)
        turns = pairs < int(self.rotated_share * self.head_width // 2)
        return turns / self.rotary_base ** (2 * pairs / self.head_width)
