"""Resolving a difference of 1% between two contenders, on a machine that drifts by more."""

import statistics
from collections.abc import Sequence

INJECTED, PLAIN, CONTROL = "injected", "plain", "plain again"
"""The control does the plain contender's work, so whatever it shows is the method's own error."""

ROUNDS = 18
"""Three times through the contenders' six orders."""

RANK = 4
"""Of 18 values, the fifth from each end bound the true median with a confidence of 97%."""


def turns() -> list[str]:
    """Return who runs when. Each has as many early turns as late ones, and as many odd as even."""
    names = [INJECTED, PLAIN, CONTROL]
    rotations = [names[first:] + names[:first] for first in range(len(names))]
    return [name for order in rotations for name in order + order[::-1]] * (ROUNDS // 6)


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> str:
    """Return the median of the ratios within each round, and its confidence interval."""
    ratios = sorted(top / bottom for top, bottom in zip(tops, bottoms, strict=True))
    assert len(ratios) == ROUNDS
    return f"{statistics.median(ratios):.4f} ({ratios[RANK]:.4f} to {ratios[-1 - RANK]:.4f})"
