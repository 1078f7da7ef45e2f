"""A run's figures, as JSON Lines and as a plot."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson

from nla_megatron.console import is_first_rank
from nla_megatron.data.atomic import atomic_file, writing
from nla_megatron.results.records import json_line

METRICS, PLOT = "metrics.jsonl", "curves.png"

_VARIANTS = {
    "shuffled ": ", vectors shuffled",
    "frozen_": ", frozen reconstructor",
    "greedy ": ", greedy",
    "quote ": ", a quote of the text",
    "": "",
}
"""A figure whose name starts so is drawn in the panel of the rest of its name."""

type Figures = dict[str, Any]


class RunLog:
    """Every rank has the `records`. The first rank writes them, if there is a `folder`."""

    def __init__(
        self, folder: Path | None, step: int, panels: Sequence[str], *, held_out: str = METRICS
    ) -> None:
        """Go on from `step`. What a killed run recorded after its last save is dropped."""
        self._files, self._panels = {"train": METRICS, "held out": held_out}, panels
        files = [folder / name for name in sorted({METRICS, held_out})] if folder and step else []
        self.records = [r for file in files for r in _read(file) if r["step"] <= step]
        self._folder, self._is_rewritten = folder if is_first_rank() else None, False

    def of(self, split: str) -> dict[int, Figures]:
        return {record["step"]: record for record in self.records if record["split"] == split}

    def add(self, step: int, split: str, figures: Figures) -> None:
        if self._folder and not self._is_rewritten:  # only now, so a refused resume changes nothing
            for name in set(self._files.values()):
                its_own = (r for r in self.records if self._files.get(r["split"]) == name)
                write_json_lines(self._folder / name, its_own)
            self._is_rewritten = True
        self.records.append(record := {"step": step, "split": split} | figures)
        if self._folder:
            path = self._folder / self._files[split]
            with writing(path, lambda: "The checkpoints are kept."), path.open("ab") as file:
                file.write(json_line(record))

    def draw(self) -> None:
        if not self._folder:
            return
        from matplotlib.figure import Figure  # takes a second

        series: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        for record in self.records:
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
        with atomic_file(self._folder / PLOT) as scratch:
            figure.savefig(scratch, dpi=110)


def write_json_lines(path: Path, records: Iterable[Figures]) -> None:
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        file.writelines(map(json_line, records))


def _read(path: Path) -> Iterator[Figures]:
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError, TypeError):  # a kill may have torn it
            if {"step", "split"} <= set(record := orjson.loads(line)):
                yield record
