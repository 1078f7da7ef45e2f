"""From an extraction's parts to the files that train each half of an NLA."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from nla_megatron.console import say
from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.templates import ar_prompt, av_prompt, wrap_explanation
from nla_megatron.prompts.tokenizing import as_messages
from nla_megatron.roles.metrics import Variance, at_norm

ORIGIN = {
    "doc_id": pa.string(),
    "n_raw_tokens": pa.int64(),
    "detokenized_text_truncated": pa.string(),
}


def part_table(rows: list[dict[str, Any]], layers: Sequence[int], vectors: Tensor) -> pa.Table:
    """`rows` hold `label`, `held_out` and each vector's origin. `vectors` are `[n, L, d]`."""
    table = pa.Table.from_pylist(
        rows, pa.schema(ORIGIN | {"label": pa.string(), "held_out": pa.bool_()})
    )
    for column, of_layer in zip(_vector_columns(layers), vectors.unbind(1), strict=True):
        values = pa.array(of_layer.flatten().numpy())
        lists = pa.FixedSizeListArray.from_arrays(values, vectors.shape[2])
        table = table.append_column(column, lists)
    return table


def write_datasets(
    parts: Sequence[Path], layers: Sequence[int], folder: Path, sidecar: Sidecar
) -> list[int]:
    """Write each layer's files, in a folder each if there are several. Return two sides' rows."""
    for layer, column in zip(layers, _vector_columns(layers), strict=True):
        home = folder / f"layer-{layer}" if len(layers) > 1 else folder
        counts = _write_layer(parts, column, home, replace(sidecar, extract_layer=layer))
    return counts


def training_columns(
    origin: pa.Table, vectors: Tensor, labels: Sequence[str], sidecar: Sidecar
) -> dict[str, Any]:
    """Return some rows of a file of `sidecar.stage`. Those for `rl` have no labels."""
    text: dict[str, Any] = {"prompt": [as_messages(av_prompt(sidecar))] * len(vectors)}
    if sidecar.stage == "ar_sft":
        text["prompt"] = [ar_prompt(label, sidecar) for label in labels]
    elif sidecar.stage == "av_sft":
        text["response"] = [wrap_explanation(label) for label in labels]
    numbers = {VECTOR: vectors, "activation_layer": [sidecar.extract_layer] * len(vectors)}
    return text | numbers | {name: origin[name] for name in ORIGIN}


def _vector_columns(layers: Sequence[int]) -> list[str]:
    return [f"{VECTOR}_{layer}" for layer in layers] if len(layers) > 1 else [VECTOR]


def _write_layer(parts: Sequence[Path], column: str, folder: Path, sidecar: Sidecar) -> list[int]:
    """Write both roles' files for each side that has rows."""
    assert sidecar.d_model is not None
    mse_scale, counts = math.sqrt(sidecar.d_model), []
    for held_out, suffix in ((False, ""), (True, "_held_out")):
        variance, norms = Variance(), []
        for _, vectors in _read(parts, column, held_out):
            variance.add(at_norm(vectors, mse_scale))
            norms.append(vectors.norm(dim=1))
        counts.append(variance.rows)
        if not variance.rows:
            continue
        if not sidecar.scale_is_set and sidecar.mode != "add":
            # Rounded, so that it does not follow the last bits of the arithmetic.
            scale = float(f"{torch.cat(norms).median():.2g}")
            sidecar = replace(sidecar, injection_scale=scale)
            say(
                f"recorded an injection scale of {scale:g}, the median norm at block "
                f"{sidecar.extract_layer}. --nla-injection-scale sets another, here or in training."
            )
        known = replace(sidecar, mse_scale=mse_scale, fve_baseline=variance.value)
        for final in (
            replace(known, role="av", stage="av_sft"),
            replace(known, role="ar", stage="ar_sft"),
        ):
            batches = (
                training_columns(table, vectors, table["label"].to_pylist(), final)
                for table, vectors in _read(parts, column, held_out)
            )
            write_activations(folder / f"{final.stage}{suffix}.parquet", batches, final)
    return counts


def _read(parts: Sequence[Path], column: str, held_out: bool) -> Iterator[tuple[pa.Table, Tensor]]:
    for part in parts:
        try:
            columns = [*ORIGIN, "label", column]
            table = pq.read_table(part, columns=columns, filters=[("held_out", "=", held_out)])
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"cannot read {part}: {error} Delete it and repeat the command. With several "
                "nodes, --output must be on a disk that they share."
            ) from None
        if len(table):
            values = table[column].combine_chunks().flatten().to_numpy()
            yield table, torch.tensor(values).view(len(table), -1)
