"""Which rows of `extract`'s output go to which stage of training."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from nla_megatron.data.paths import natural_order
from nla_megatron.data.row_readers import LAYER, TEXT, VECTOR, Row, parquet_rows
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar
from nla_megatron.errors import InputError
from nla_megatron.extraction.training_files import ORIGIN
from nla_megatron.prompts.templates import av_prompt

STAGES = ("av_sft", "ar_sft", "rl")
SIDES = ("", "_held_out")


@dataclass(frozen=True, kw_only=True)
class Split:
    shares: Sequence[float]
    """Of the documents, in the order of `STAGES`."""
    seed: int
    limit: int | None


@dataclass(frozen=True, eq=False)
class Portion:
    """The rows of one of `extract`'s files that make one of ours."""

    source: Path
    sidecar: Sidecar
    stage: str
    side: str
    chosen: np.ndarray
    """A mask of the source's rows."""

    @property
    def name(self) -> str:
        return f"{self.stage}{self.side}.parquet"

    @property
    def needs_labels(self) -> bool:
        return self.stage != "rl"

    def __len__(self) -> int:
        return int(self.chosen.sum())

    def rows(self, *columns: str) -> Iterator[Row]:
        wanted = np.trim_zeros(self.chosen, "b")  # a trial need not read to the end
        pairs = zip(wanted, parquet_rows(self.source, columns), strict=False)
        return (row for is_chosen, row in pairs if is_chosen)


def extractions_in(folder: Path) -> list[Path]:
    """Return `folder`, or its folder for each layer."""
    found = sorted(folder.glob("layer-*/"), key=natural_order)
    if not found or (folder / "av_sft.parquet").is_file():  # as for one pair over several layers
        found = [folder]
    for home in found:
        if not (home / "av_sft.parquet").is_file():
            raise InputError(f"{home} has no av_sft.parquet. Name the folder that extract wrote.")
    return found


def is_from_label(sidecar: Sidecar) -> bool:
    return str((sidecar.provenance or {}).get("created_by")).endswith(" label")


def allot(folder: Path, split: Split) -> list[Portion]:
    """Give each document to one stage. What `extract` held out stays held out."""
    portions: list[Portion] = []
    stage_of: dict[str, str] = {}
    for side in SIDES:
        if (source := folder / f"av_sft{side}.parquet").exists():
            sidecar = _checked_sidecar(source)
            stages = np.array(list(_stages(source, split, stage_of)))
            portions += [
                Portion(source, sidecar, stage, side, stages == stage)
                for stage, share in zip(STAGES, split.shares, strict=True)
                if share
            ]
    for portion in portions:
        if not (portion.side or len(portion)):
            raise InputError(
                f"of the {len(stage_of):,} documents in {folder}, none fell to {portion.name}. "
                "Extract more, or change --shares or --seed."
            )
    return _limited(portions, split.limit) if split.limit else portions


def _stages(source: Path, split: Split, stage_of: dict[str, str]) -> Iterator[str]:
    """Yield each row's stage."""
    for name, group in groupby(_checked_rows(source), itemgetter("doc_id")):
        rows = list(group)
        # The text decides, not the id, so that copies of a document stay together.
        draw = random.Random(f"stage {split.seed} {rows[-1][TEXT]}")
        yield from [stage_of.setdefault(name, draw.choices(STAGES, split.shares)[0])] * len(rows)


def _limited(portions: list[Portion], limit: int) -> list[Portion]:
    """Keep the same share of each file, from its start, so that `limit` rows need a label."""
    depths = np.concatenate([np.arange(len(p)) / max(len(p), 1) for p in portions])
    owners = np.repeat(range(len(portions)), [len(p) for p in portions])
    order = owners[np.argsort(depths, kind="stable")]
    calls = np.array([p.needs_labels for p in portions])[order].cumsum()
    counts = np.bincount(order[calls <= limit], minlength=len(portions))
    return [
        replace(portion, chosen=portion.chosen & (portion.chosen.cumsum() <= count))
        for portion, count in zip(portions, counts, strict=True)
    ]


def _checked_sidecar(source: Path) -> Sidecar:
    sidecar = load_sidecar(source)
    if is_from_label(sidecar):
        raise InputError(f"label wrote {source}. Name the folder that extract wrote.")
    av_prompt(sidecar.example)
    first = next(parquet_rows(source), None)
    if first is None:
        raise InputError(f"{source} has no rows.")
    if missing := [
        name for name in (*ORIGIN, VECTOR, *[LAYER] * bool(sidecar.layers)) if name not in first
    ]:
        raise InputError(f"{source} has no column {missing[0]}, which extract writes.")
    if (shape := np.shape(first[VECTOR])) != (sidecar.d_model,):
        raise InputError(
            f"{source} has vectors of shape {list(shape)}, but its sidecar's d_model is "
            f"{sidecar.d_model}. Use the sidecar that extract wrote with it."
        )
    return sidecar


def _checked_rows(source: Path) -> Iterator[Row]:
    for number, row in enumerate(parquet_rows(source, ["doc_id", TEXT])):
        for name, value in row.items():
            if not isinstance(value, str):
                raise InputError(f"{source}, row {number}: {name} is {value!r:.40}, not text.")
        yield row
