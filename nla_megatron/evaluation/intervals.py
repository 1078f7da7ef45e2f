"""Figures as ratios of sums over rows, and their intervals, from resampling documents."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from nla_megatron.data.report_file import Figure

CONFIDENCE = 0.95
RESAMPLES = 2000
FEWEST_DOCUMENTS = 10
"""With fewer, a resampled interval is far too narrow."""

MOST_GROUPS = 2000
"""More documents are resampled in groups, which gives sums the same spread in less memory."""


@dataclass(frozen=True)
class Ratio:
    """The sum of `top` over the sum of `bottom`. A row with a NaN in either is left out."""

    top: np.ndarray
    bottom: np.ndarray

    def __sub__(self, other: "Ratio") -> "Difference":
        return Difference(self, other)


@dataclass(frozen=True)
class Difference:
    """Paired: it takes the rows that both ratios have, and each resample serves both."""

    first: Ratio
    second: Ratio


def mean(values: np.ndarray) -> Ratio:
    return Ratio(values, np.ones_like(values))


class Bootstrap:
    """Rows of one document are alike, so whole documents are drawn, with replacement."""

    def __init__(self, documents: np.ndarray) -> None:
        """`documents` numbers each row's document, from 0."""
        self._documents, self._groups = documents, documents % MOST_GROUPS
        count = int(self._groups.max()) + 1
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        self._weights = draws.astype(float)

    def estimate(self, statistic: Ratio | Difference) -> Figure | None:
        """Return None if too few documents count towards it."""
        ratios = [statistic] if isinstance(statistic, Ratio) else list(vars(statistic).values())
        known = np.all([np.isfinite(r.top) & np.isfinite(r.bottom) for r in ratios], axis=0)
        documents = min(len(np.unique(self._documents[known & (r.bottom != 0)])) for r in ratios)
        if documents < FEWEST_DOCUMENTS:
            return None
        value, *less = (float(r.top[known].sum() / r.bottom[known].sum()) for r in ratios)
        with np.errstate(all="ignore"):  # a resample may miss every document that counts
            first, *second = (
                self._sums(r.top, known) / self._sums(r.bottom, known) for r in ratios
            )
        tail = _tail(documents)
        low, high = np.nanquantile(first - sum(second), [tail, 1 - tail])
        return Figure(value=value - sum(less), low=low, high=high, rows=int(known.sum()))

    def _sums(self, values: np.ndarray, known: np.ndarray) -> np.ndarray:
        by_group = np.bincount(self._groups[known], values[known], self._weights.shape[1])
        return self._weights @ by_group


def _tail(documents: int) -> float:
    """Plain percentiles cover too seldom when documents are few. Widen them as Student's t does."""
    t = special.stdtrit(documents - 1, (1 + CONFIDENCE) / 2)
    return float(special.ndtr(-t * np.sqrt(documents / (documents - 1))))
