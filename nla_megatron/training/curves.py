"""A run's figures, as metrics.jsonl and as a plot."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import orjson

from nla_megatron.data.atomic import atomic_file, writing

FORMAT_VERSION = 1
METRICS, PLOT = "metrics.jsonl", "curves.png"

_PANELS = ("lm loss", "mse", "fve", "grad norm", "learning rate")
_VARIANTS = {"shuffled ": ", vectors shuffled", "frozen_": ", frozen reconstructor", "": ""}
"""A figure whose name starts so is drawn in the panel of the rest of its name."""


class Curves:
    def __init__(
        self, folder: Path, step: int, *, panels: Sequence[str] = _PANELS, held_out: str = METRICS
    ) -> None:
        """Go on from `step`. What a killed run recorded after its last save is dropped."""
        self._files = {"train": folder / METRICS, "held out": folder / held_out}
        self._plot, self._panels = folder / PLOT, panels
        for path in set(self._files.values()):
            with atomic_file(path) as scratch, scratch.open("wb") as file:
                file.writelines(_line(r) for r in _records(path) if step and r["step"] <= step)

    def add(self, step: int, split: str, figures: dict[str, Any]) -> None:
        record = {"format_version": FORMAT_VERSION, "step": step, "split": split} | figures
        path = self._files[split]
        with writing(path, lambda: "The checkpoints are kept."), path.open("ab") as file:
            file.write(_line(record))

    def draw(self) -> None:
        from matplotlib.figure import Figure  # takes a second

        series: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        for record in chain(*map(_records, dict.fromkeys(self._files.values()))):
            for name, value in record.items():
                prefix = next(filter(name.startswith, _VARIANTS))
                if (panel := name.removeprefix(prefix)) in self._panels:
                    label = record["split"] + _VARIANTS[prefix]
                    series[panel][label][record["step"]] = math.nan if value is None else value
        if not (panels := [panel for panel in self._panels if panel in series]):
            return
        figure = Figure((4.2 * len(panels), 3.4), layout="constrained")
        for axes, panel in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            for label, points in series[panel].items():
                style = {"linewidth": 1} if label == "train" else {"marker": "o", "markersize": 4}
                axes.plot(list(points), list(points.values()), label=label, **style)
            axes.set(title=panel, xlabel="step")
            axes.grid(alpha=0.3)
            if len(series[panel]) > 1:
                axes.legend()
        with atomic_file(self._plot) as scratch:
            figure.savefig(scratch, dpi=110)


def _records(path: Path) -> Iterator[dict[str, Any]]:
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # a kill may have torn it
                    if {"step", "split"} <= set(record := orjson.loads(line)):
                        yield record


def _line(record: dict[str, Any]) -> bytes:
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
