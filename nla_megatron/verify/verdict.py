"""The verdict, and the table that shows it."""

from collections.abc import Sequence
from dataclasses import dataclass

from nla_megatron.errors import CheckFailed

ROWS_SHOWN = 3


@dataclass(frozen=True)
class Result:
    """One mode's errors, by the name of the loss or gradient."""

    title: str
    errors: dict[str, float]
    control: dict[str, float]
    """The same with every vector moved by one position."""
    tolerance: float

    @property
    def matches(self) -> bool:
        return max(self.errors.values()) <= self.tolerance

    @property
    def control_is_caught(self) -> bool:
        return max(self.control.values()) > self.tolerance


def report(results: Sequence[Result], *, show: bool) -> None:
    """Print the worst errors, and raise `CheckFailed` unless the layout is proven."""
    for result in results if show else ():
        print(f"{result.title}: {len(result.errors) - 1} gradients, limit {result.tolerance:.2g}")
        worst = sorted(result.errors, key=result.errors.__getitem__, reverse=True)[:ROWS_SHOWN]
        for name in dict.fromkeys([*worst, "loss"]):
            error = result.errors[name]
            print(f"  {error:8.1e}  {'ok' if error <= result.tolerance else 'MISMATCH':8}  {name}")
        verdict = "caught" if result.control_is_caught else "MISSED"
        print(f"  {max(result.control.values()):8.1e}  {verdict:8}  control: vectors moved by one")
    if wrong := [result.title for result in results if not result.matches]:
        raise CheckFailed(f"this layout does not equal one rank in {' or '.join(wrong)}.")
    if not all(result.control_is_caught for result in results):
        raise CheckFailed("misplaced vectors went unnoticed, so this run proves nothing.")
    if show:
        print("PASS: this layout equals one rank, and misplaced vectors do not.")
