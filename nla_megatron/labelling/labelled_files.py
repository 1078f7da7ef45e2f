"""The folder that `label` writes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import batched, compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from tqdm import tqdm

from nla_megatron.console import progress
from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.atomic import check_writable_beside
from nla_megatron.data.row_readers import LAYER, TEXT, VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import NAME, find_sidecar, save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.extraction.training_files import CONTEXT, training_columns
from nla_megatron.labelling.split import Portion, is_from_label
from nla_megatron.roles.metrics import VarianceByLayer, at_norm

BATCH_ROWS = 256


def check_output_folder(output: Path, answers: Path) -> None:
    """A folder is replaced only if `label` wrote all of it, and its answers outlive it."""
    if answers.resolve().is_relative_to(output.resolve()):
        raise InputError(f"{answers} is inside {output}, which a later run replaces. Move it out.")
    if output.is_file() or output.is_mount():
        raise InputError(f"{output} is a file or a mount point. Name a new folder as --output.")
    files = sorted(file for file in output.rglob("*") if not file.is_dir())
    if others := [file for file in files if not _is_ours(file)]:
        raise InputError(
            f"{output} holds {others[0].relative_to(output)}, which label did not write. Move it, "
            "or choose another --output."
        )
    if files and not answers.exists():
        raise InputError(
            f"{output} holds labels, but {answers} is missing, so they could not be made again. "
            "Name their answers with --answers, remove the folder, or choose another --output."
        )
    check_writable_beside(output.resolve())


def _is_ours(file: Path) -> bool:
    data = file.with_name(file.name.removesuffix(f".{NAME}"))
    sidecar = find_sidecar(data) if data.suffix == ".parquet" else None
    return sidecar is not None and is_from_label(sidecar)


def write_portion(
    portion: Portion, path: Path, label_of: Callable[[str], str], history: Mapping[str, Any]
) -> None:
    """Write the rows that have a label or need none. `history` joins the sidecar."""
    inherited = dict(portion.sidecar.provenance or {})
    parent = inherited.pop("dataset_id", portion.source.stem)
    sidecar = replace(
        portion.sidecar,
        role="ar" if portion.stage == "ar_sft" else "av",
        stage=portion.stage,
        shows_whitespace=None,
        provenance=inherited | {"parent_datasets": [parent], **history},
    )
    variance = VarianceByLayer()
    with progress(f"Writing {portion.name}", len(portion), "rows") as bar:
        rows = write_activations(path, _batches(portion, sidecar, label_of, variance, bar), sidecar)
    # Only now is the baseline known, and the folder is not yet in place.
    save_sidecar(replace(sidecar, row_count=rows, fve_baseline=variance.value), path)


def _batches(
    portion: Portion,
    sidecar: Sidecar,
    label_of: Callable[[str], str],
    variance: VarianceByLayer,
    bar: tqdm,
) -> Iterator[dict[str, Any]]:
    for batch in batched(
        portion.rows(*CONTEXT, VECTOR, *[LAYER] * bool(sidecar.layers)), BATCH_ROWS
    ):
        rows, labels = list(batch), []
        if portion.needs_labels:
            found = [label_of(row[TEXT]) for row in batch]
            rows, labels = list(compress(batch, found)), list(filter(None, found))
        if rows:
            vectors = torch.from_numpy(np.stack([row[VECTOR] for row in rows]))
            layers = [row.get(LAYER, sidecar.extract_layer) for row in rows]
            variance.add(at_norm(vectors, sidecar.mse_scale), layers)
            origin = pa.Table.from_pylist(rows, pa.schema(CONTEXT))
            yield training_columns(origin, vectors, labels, sidecar, layers)
        bar.update(len(batch))
