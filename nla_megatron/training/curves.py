"""A run's figures, as metrics.jsonl and as a plot."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from nla_megatron.data.atomic import atomic_file, writing

FORMAT_VERSION = 1
METRICS, PLOT = "metrics.jsonl", "curves.png"

_PANELS = ("lm loss", "mse", "fve", "grad norm", "learning rate")


class Curves:
    def __init__(self, folder: Path, step: int) -> None:
        """Go on from `step`. What a killed run recorded after its last save is dropped."""
        self._metrics, self._plot = folder / METRICS, folder / PLOT
        with atomic_file(self._metrics) as scratch, scratch.open("wb") as file:
            file.writelines(_line(r) for r in self._records() if 0 < r["step"] <= step)

    def add(self, step: int, split: str, figures: dict[str, Any]) -> None:
        record = {"format_version": FORMAT_VERSION, "step": step, "split": split} | figures
        with (
            writing(self._metrics, lambda: "The checkpoints are kept."),
            self._metrics.open("ab") as file,
        ):
            file.write(_line(record))

    def draw(self) -> None:
        from matplotlib.figure import Figure  # takes a second

        series: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        for record in self._records():
            for name, value in record.items():
                if (panel := name.removeprefix("shuffled ")) in _PANELS:
                    label = record["split"] + (", vectors shuffled" if panel != name else "")
                    series[panel][label][record["step"]] = math.nan if value is None else value
        if not (panels := [panel for panel in _PANELS if panel in series]):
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

    def _records(self) -> Iterator[dict[str, Any]]:
        if self._metrics.is_file():
            with self._metrics.open("rb") as file:
                for line in file:
                    with contextlib.suppress(ValueError, TypeError):  # a kill may have torn it
                        if {"step", "split"} <= set(record := orjson.loads(line)):
                            yield record


def _line(record: dict[str, Any]) -> bytes:
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
