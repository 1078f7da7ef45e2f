"""Resolving a difference of 1% between two contenders, on a machine that drifts by more."""

import statistics
from collections.abc import Sequence

from scipy.stats import binom

INJECTED, PLAIN, CONTROL = "injected", "plain", "plain again"
"""The control does the plain contender's work, so whatever it shows is the method's own error."""


def turns(rounds: int) -> list[str]:
    """Return who runs when. Each has as many early turns as late ones, and as many odd as even."""
    assert rounds % 6 == 0, "the contenders have six orders"
    names = [INJECTED, PLAIN, CONTROL]
    rotations = [names[first:] + names[:first] for first in range(len(names))]
    return [name for order in rotations for name in order + order[::-1]] * (rounds // 6)


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> str:
    """Return the median of the ratios within each round, and its 95% confidence interval."""
    ratios = sorted(top / bottom for top, bottom in zip(tops, bottoms, strict=True))
    rank = int(binom.ppf(0.025, len(ratios), 0.5)) - 1
    return f"{statistics.median(ratios):.4f} ({ratios[rank]:.4f} to {ratios[-1 - rank]:.4f})"
