"""What a job left out of a corpus, so that nothing is lost without a count and a reason."""

from collections import Counter
from typing import Any

BLANK = "are blank, and left out"

_NAMES_KEPT = 5


def left_out_by_template(kind: str) -> str:
    return f"have {kind}, which the model's chat template leaves out"


class Omissions:
    """For each reason, how many documents it held for, and the names of the first few."""

    def __init__(self) -> None:
        self.counts, self._names = Counter[str](), dict[str, list[str]]()

    def add(self, reason: str, name: str) -> None:
        self.merge({reason: {"documents": 1, "first": [name]}})

    def merge(self, record: dict[str, Any]) -> None:
        """Add what another's `record` holds."""
        for reason, found in record.items():
            self.counts[reason] += found["documents"]
            self._names[reason] = [*self._names.get(reason, ()), *found["first"]][:_NAMES_KEPT]

    def record(self) -> dict[str, Any]:
        return {r: {"documents": n, "first": self._names[r]} for r, n in self.counts.items()}

    def sentences(self) -> list[str]:
        return [
            f"{count:,} document(s) {reason}: {'; '.join(self._names[reason])}"
            + (f"; and {count - _NAMES_KEPT:,} more" if count > _NAMES_KEPT else "")
            for reason, count in self.counts.items()
        ]
