"""How close a reconstruction is: cosine, MSE, and the fraction of variance explained (FVE)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rescale(vectors: Tensor, norm: float | None) -> Tensor:
    """Give each row this norm, in float64. None leaves them raw, and a zero row stays zero."""
    return vectors.double() if norm is None else F.normalize(vectors.double(), dim=-1) * norm


class Variance:
    """The mean of (v − μ)² over every element of a stream of rows: the denominator of FVE."""

    def __init__(self) -> None:
        self.rows = 0
        self._mean, self._squares = torch.zeros((), dtype=torch.float64), 0.0

    def add(self, vectors: Tensor) -> None:
        if not (count := len(vectors)):
            return
        # Activations share a large mean, which a plain sum of squares would have to cancel.
        mean = vectors.mean(0)
        shift, total = mean - self._mean, self.rows + count
        between = shift.square().mean() * self.rows * count / total
        self._squares += float((vectors - mean).square().mean() * count + between)
        self._mean, self.rows = self._mean + shift * count / total, total

    @property
    def value(self) -> float | None:
        """None when the rows do not vary beyond rounding, as with one row."""
        variance = self._squares / max(self.rows, 1)
        return variance if variance > 1e-12 * self._mean.square().mean() else None
