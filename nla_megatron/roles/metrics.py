"""How close a reconstruction is: cosine, MSE, and the fraction of variance explained (FVE)."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def at_norm(vectors: Tensor, norm: float | None) -> Tensor:
    """Give each row this norm, in float64. None leaves them raw, and a zero row stays zero."""
    return vectors.double() if norm is None else F.normalize(vectors.double(), dim=-1) * norm


class Variance:
    """The mean of (v − μ)² over every element of a stream of rows: the denominator of FVE."""

    def __init__(self) -> None:
        self.rows = 0
        self.mean, self._squares = torch.zeros((), dtype=torch.float64), 0.0

    def add(self, vectors: Tensor) -> None:
        # Activations share a large mean, which a plain sum of squares would have to cancel.
        count, mean = len(vectors), vectors.mean(0)
        shift, total = mean - self.mean, self.rows + count
        between = shift.square().mean() * self.rows * count / total
        self._squares += float((vectors - mean).square().mean() * count + between)
        self.mean, self.rows = self.mean + shift * count / total, total

    @property
    def value(self) -> float | None:
        """None when the rows do not vary beyond rounding, as with one row."""
        variance = self._squares / max(self.rows, 1)
        return variance if variance > 1e-12 * self.mean.square().mean() else None


class VarianceByLayer:
    """The same, around each layer's own mean: knowing the layer explains nothing."""

    def __init__(self) -> None:
        self._layers = defaultdict[int | None, Variance](Variance)

    def add(self, vectors: Tensor, layers: Sequence[int | None]) -> None:
        for layer, rows in rows_by_layer(layers).items():
            self._layers[layer].add(vectors[rows])

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self._layers.values())

    @property
    def value(self) -> float | None:
        parts = self._layers.values()
        return sum(each.rows / self.rows * (each.value or 0) for each in parts) or None


def rows_by_layer(layers: Sequence[int | None]) -> dict[int | None, list[int]]:
    rows = defaultdict(list)
    for row, layer in enumerate(layers):
        rows[layer].append(row)
    return rows


@dataclass(frozen=True, eq=False)
class Scores:
    """How well N explanations recover their vectors, with both sides at the sidecar's norm."""

    cosine: Tensor
    """`[N]`."""
    mse: Tensor
    """`[N]`: the mean squared error an element. At the usual norm, √d, it is 2(1 − cosine)."""
    fve: float
    """The fraction of these vectors' variance explained. NaN for one vector, or equal ones."""
    shuffled_fve: float
    """The same, with each vector against the other rows' explanations: what chance would give."""
    shuffled_cosine: float
    """The mean cosine of those wrong pairs. NaN for one vector."""


class Tally:
    """Scores a stream of reconstructions, with both sides of each pair rescaled to `norm`."""

    def __init__(self, norm: float | None) -> None:
        self._norm = norm
        self._predictions, self._targets = Variance(), Variance()
        self._directions = torch.zeros((), dtype=torch.float64)  # each side's sum of unit vectors
        # Not a small tensor for each batch, which would pin the heap that the large ones left.
        self._cosines, self._errors = array("d"), array("d")

    def add(self, predictions: Tensor, targets: Tensor) -> None:
        predictions, targets = at_norm(predictions, self._norm), at_norm(targets, self._norm)
        self._predictions.add(predictions)
        self._targets.add(targets)
        self._directions = self._directions + at_norm(torch.stack([predictions, targets]), 1).sum(1)
        self._cosines.extend(F.cosine_similarity(predictions, targets).tolist())
        self._errors.extend((predictions - targets).square().mean(1).tolist())

    def scores(self) -> Scores:
        cosines, errors = (
            torch.tensor(x, dtype=torch.float64) for x in (self._cosines, self._errors)
        )
        count, mse = len(errors), errors.mean().item()
        fve = shuffled_fve = math.nan
        if variance := self._targets.value:
            # The error over all pairs follows from the moments. Without the true pairs, it is
            # the mean over every shuffle that moves each row, and so needs no seed.
            offset = float((self._predictions.mean - self._targets.mean).square().mean())
            all_pairs = variance + (self._predictions.value or 0.0) + offset
            wrong_pairs = (count * all_pairs - mse) / (count - 1)
            fve, shuffled_fve = 1 - mse / variance, 1 - wrong_pairs / variance
        wrong_cosines = (self._directions.prod(0).sum() - cosines.sum()) / (count * (count - 1))
        shuffled_cosine = wrong_cosines.item() if count > 1 else math.nan
        return Scores(cosines.float(), errors.float(), fve, shuffled_fve, shuffled_cosine)

    def shuffled_cosines(self, targets: Tensor, cosines: Tensor) -> Tensor:
        """For some rows that were added, the mean cosine with all other rows' reconstructions."""
        with_all = at_norm(targets, 1) @ self._directions[0]
        return (with_all - cosines) / (self._targets.rows - 1 or math.nan)


def scores_by_layer(
    predictions: Tensor, targets: Tensor, layers: Sequence[int | None], norm: float | None
) -> Scores:
    """Score each layer's rows among themselves, and average the figures over the layers."""
    rows, figures = torch.empty(2, len(targets)), []
    for own in rows_by_layer(layers).values():
        (tally := Tally(norm)).add(predictions[own], targets[own])
        scores = tally.scores()
        rows[:, own] = torch.stack([scores.cosine, scores.mse])
        figures.append([scores.fve, scores.shuffled_fve, scores.shuffled_cosine])
    return Scores(rows[0], rows[1], *torch.tensor(figures, dtype=torch.float64).nanmean(0).tolist())
