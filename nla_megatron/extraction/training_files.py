"""From an extraction's parts to the files that train each half of an NLA."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from operator import call
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor

from nla_megatron.console import say
from nla_megatron.data.activation_writer import ActivationWriter
from nla_megatron.data.atomic import flush_to_disk
from nla_megatron.data.row_readers import IDS, LAYER, TEXT, VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.templates import ar_prompt, av_prompt, wrap_explanation
from nla_megatron.prompts.tokenizing import as_messages
from nla_megatron.roles.metrics import VarianceByLayer, at_norm

ORIGIN = {"doc_id": pa.string(), "n_raw_tokens": pa.int64(), TEXT: pa.string()}
CONTEXT = ORIGIN | {IDS: pa.list_(pa.int32())}
"""The ids are null in rows that an earlier release extracted."""

_WRITERS, _HELD_OUT = 4, "_held_out"


def part_table(rows: list[dict[str, Any]], layers: Sequence[int], vectors: Tensor) -> pa.Table:
    """`rows` hold `label`, `held_out` and each vector's origin. `vectors` are `[n, L, d]`."""
    table = pa.Table.from_pylist(
        rows, pa.schema(CONTEXT | {"label": pa.string(), "held_out": pa.bool_()})
    )
    for column, of_layer in zip(_vector_columns(layers), vectors.unbind(1), strict=True):
        values = pa.array(of_layer.flatten().numpy())
        lists = pa.FixedSizeListArray.from_arrays(values, vectors.shape[2])
        table = table.append_column(column, lists)
    return table


def write_datasets(
    parts: Iterable[Path], layers: Sequence[int], folder: Path, sidecar: Sidecar
) -> list[int]:
    """Write each layer's files, in a folder each if there are several. Return two sides' rows.

    A pair for several layers gets one set for them all, and each layer's held-out rows once more,
    to be evaluated on. Each part is read once, as it comes, so little is left to do after the last.
    """
    share = 1 / (4 * len(layers))  # together, the files hold one usual row group in memory
    with ExitStack() as stack:

        def side(home: Path, sidecar: Sidecar, suffix: str) -> _Side:
            home.mkdir(parents=True, exist_ok=True)
            return stack.enter_context(_Side(home, sidecar, share, suffix))

        mixed = [side(folder, sidecar, end) for end in ("", _HELD_OUT)] if sidecar.layers else []
        groups: list[list[_Side]] = []
        for layer in layers:
            home = folder / f"layer-{layer}" if len(layers) > 1 or mixed else folder
            own = _of_one_layer(sidecar, layer)
            groups.append([*(mixed or [side(home, own, "")]), side(home, own, _HELD_OUT)])
        threads = stack.enter_context(ThreadPoolExecutor(_WRITERS))
        for part in parts:
            for (first, *others), layer, column in zip(
                groups, layers, _vector_columns(layers), strict=True
            ):
                train, held_out = _read(part, column)
                tables = [(first, train), *((other, held_out) for other in others)]
                tasks = [task for each, table in tables for task in each.tasks_to_add(table, layer)]
                list(threads.map(call, tasks))
        files = {file for each in chain(*groups) for file in each.files}
        list(threads.map(_finish, files))
    for group in [list(dict.fromkeys(chain(*groups)))] if mixed else groups:
        _save_sidecars([each for each in group if each.variance.rows])
    return [each.variance.rows for each in groups[0][:2]]


def training_columns(
    origin: pa.Table,
    vectors: Tensor,
    labels: Sequence[str],
    sidecar: Sidecar,
    layers: Sequence[Any],
) -> dict[str, Any]:
    """Return some rows of a file of `sidecar.stage`. Those for `rl` have no labels."""
    told = {layer: sidecar.at(layer) for layer in set(layers)}
    prompts = {layer: as_messages(av_prompt(own)) for layer, own in told.items()}
    text: dict[str, Any] = {"prompt": [prompts[layer] for layer in layers]}
    if sidecar.stage == "ar_sft":
        text["prompt"] = [
            ar_prompt(x, told[layer]) for x, layer in zip(labels, layers, strict=True)
        ]
    elif sidecar.stage == "av_sft":
        text["response"] = [wrap_explanation(label) for label in labels]
    return text | {VECTOR: vectors, LAYER: list(layers)} | {name: origin[name] for name in CONTEXT}


def _of_one_layer(sidecar: Sidecar, layer: int) -> Sidecar:
    told = sidecar.at(layer)
    av, ar = (text and told.with_layer(text) for text in (told.av_template, told.ar_template))
    return replace(sidecar, extract_layer=layer, layers=None, av_template=av, ar_template=ar)


def _vector_columns(layers: Sequence[int]) -> list[str]:
    return [f"{VECTOR}_{layer}" for layer in layers] if len(layers) > 1 else [VECTOR]


class _Side(ExitStack):
    """The training rows, or the held-out rows: a file for each half, and their figures."""

    def __init__(self, folder: Path, sidecar: Sidecar, share: float, suffix: str) -> None:
        super().__init__()
        assert sidecar.d_model is not None
        self.sidecar = replace(sidecar, mse_scale=math.sqrt(sidecar.d_model))
        self.variance = VarianceByLayer()
        self._norms = Counter[float]()
        self.files: dict[ActivationWriter, Sidecar] = {}
        for half in (
            replace(self.sidecar, role="av", stage="av_sft"),
            replace(self.sidecar, role="ar", stage="ar_sft"),
        ):
            path = folder / f"{half.stage}{suffix}.parquet"
            file = ActivationWriter(path, sidecar.d_model, share=share)
            self.files[file] = half
            self.callback(file.close)

    def tasks_to_add(self, table: pa.Table, layer: int) -> list[Callable[[], None]]:
        """They may run side by side."""
        if not len(table):
            return []
        values = table[VECTOR].combine_chunks().flatten().to_numpy()
        vectors, labels = torch.tensor(values).view(len(table), -1), table["label"].to_pylist()

        def write(file: ActivationWriter) -> None:
            file.add(
                training_columns(table, vectors, labels, self.files[file], [layer] * len(table))
            )
            flush_to_disk(file.path)  # or the end would wait for all of it

        return [
            *(partial(write, file) for file in self.files),
            partial(self._measure, vectors, layer),
        ]

    def _measure(self, vectors: Tensor, layer: int) -> None:
        for rows in vectors.split(128):  # whose copies in float64 stay in the processor's cache
            self.variance.add(at_norm(rows, self.sidecar.mse_scale), [layer] * len(rows))
        # Rounded, so that the scale does not follow the last bits of the arithmetic.
        self._norms.update(float(f"{norm:.2g}") for norm in vectors.norm(dim=1).tolist())

    @property
    def median_norm(self) -> float:
        norms, counts = zip(*sorted(self._norms.items()), strict=True)
        return norms[bisect_right(list(accumulate(counts)), (sum(counts) - 1) // 2)]


def _finish(file: ActivationWriter) -> None:
    file.finish()
    if file.rows:
        flush_to_disk(file.path)


def _save_sidecars(sides: Sequence[_Side]) -> None:
    """All get the scale of the first."""
    scale: dict[str, Any] = {}
    if sides and not (sidecar := sides[0].sidecar).scale_is_set and sidecar.mode != "add":
        scale = {"injection_scale": sides[0].median_norm}
        where = "these blocks" if sidecar.layers else f"block {sidecar.extract_layer}"
        say(
            f"recorded an injection scale of {sides[0].median_norm:g}, the median norm at "
            f"{where}. --nla-injection-scale sets another, here or in training."
        )
    for side in sides:
        for file, half in side.files.items():
            known = replace(half, fve_baseline=side.variance.value, **scale)
            save_sidecar(file.described(known), file.path)


def _read(part: Path, column: str) -> tuple[pa.Table, pa.Table]:
    """Return a part's training rows and its held-out rows, with the vectors of one layer."""
    try:
        with pq.ParquetFile(part) as file:
            table = file.read([*CONTEXT, "label", "held_out", column])
        table = table.rename_columns({column: VECTOR})
    except (pa.ArrowException, OSError, KeyError) as error:
        raise InputError(
            f"cannot read {part}: {error} Delete it and repeat the command. With several "
            "nodes, --output must be on a disk that they share."
        ) from None
    if IDS not in table.column_names:
        table = table.append_column(IDS, pa.nulls(len(table), CONTEXT[IDS]))
    return table.filter(pc.invert(table["held_out"])), table.filter(table["held_out"])
