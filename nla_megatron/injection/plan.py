"""A plan says which position gets which vector. Applying one never scans, loops or waits."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

Mode = Literal["replace", "add"]

type Write = Mode | Literal["shift"]
"""`add` matches a vector's norm to the hidden state's. `shift`, which steers, adds it as it is."""

NO_SITE = -1
"""The slot of a position that gets no vector."""


@dataclass(frozen=True)
class Plan:
    """`slots[b, s]` is the row of `vectors` `[N, d]` for token `[b, s]`, or `NO_SITE`.

    `slots` has the tokens' shape, so whatever slices the tokens can slice the plan.
    """

    slots: Tensor
    vectors: Tensor

    @classmethod
    def from_sites(cls, sites: Tensor, vectors: Tensor) -> Self:
        """Hand out `vectors` to the mask `sites` in row-major order."""
        order = sites.flatten().cumsum(0).view_as(sites) - 1
        return cls(order.masked_fill(~sites, NO_SITE), vectors)

    def shard(self, start: int, end: int) -> Self:
        """Return the plan of positions `start` up to `end`."""
        return type(self)(self.slots[:, start:end], self.vectors)

    def sequence_first(self) -> Self:
        """Return the plan for hidden states in Megatron's order, `[S, B, d]`."""
        return type(self)(self.slots.T.contiguous(), self.vectors)

    def apply(self, hidden: Tensor, mode: Write) -> Tensor:
        """Return `hidden` `[*slots.shape, d]` with the vectors written in, as a new tensor."""
        if mode == "replace":
            written = self._spread(self.vectors.to(hidden))
        elif mode == "shift":
            written = (hidden + self._spread(self.vectors.to(hidden.device))).to(hidden.dtype)
        else:
            vectors = self.vectors.to(hidden.device)
            directions = vectors / (_norm(vectors) + 1e-9)
            written = (hidden + _norm(hidden) * self._spread(directions)).to(hidden.dtype)
        return torch.where((self.slots != NO_SITE).unsqueeze(-1), written, hidden)

    def _spread(self, rows: Tensor) -> Tensor:
        # NO_SITE indexes the appended row of zeros, which also serves a plan with no vectors.
        return F.pad(rows, (0, 0, 0, 1))[self.slots]


def rescale(vectors: Tensor, norm: float | None) -> Tensor:
    """Give each vector the length `norm`, in fp32 or better. `None` and zero vectors stay raw."""
    if norm is None:
        return vectors
    length = _norm(vectors)
    return vectors / length.masked_fill(length == 0, 1) * norm


def _norm(vectors: Tensor) -> Tensor:
    wide = torch.promote_types(vectors.dtype, torch.float32)
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=wide)
