"""Checking a data file as training would, with no model."""

from pathlib import Path

import numpy as np

from nla_megatron.data.activations import Activations, open_activations
from nla_megatron.data.bad_rows import check_vectors
from nla_megatron.data.paths import list_shards, natural_order
from nla_megatron.data.precedence import Overrides, merge_sidecars
from nla_megatron.data.row_readers import READERS
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import NAME, find_sidecar, load_sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.markers import check_tokenizer
from nla_megatron.prompts.samples import Samples, check_samples
from nla_megatron.prompts.tokenizing import load_tokenizer

NORM_ROWS = 10_000
SHOWN_CHARACTERS = 200


def data_sets_in(path: str) -> list[str]:
    """Return `path` if it is a file or its shards, and else what lies in it, as after `extract`."""
    if not (folder := Path(path).expanduser()).is_dir():
        return [path]
    if layers := [layer for layer in folder.glob("layer-*") if layer.is_dir()]:
        return [
            found
            for layer in sorted(layers, key=natural_order)
            for found in data_sets_in(str(layer))
        ]
    try:
        find_sidecar(folder)
    except InputError:  # the files' sidecars differ, or else checking one will say what is wrong
        if not (folder / NAME).exists():
            return [str(file) for file in list_shards(folder, READERS)]
    return [path]


def check_file(
    path: str,
    *,
    tokenizer: str | None = None,
    sidecar: str | None = None,
    max_length: int | None = None,
) -> str:
    """Run the checks that suit the file's stage, and return lines that say what it holds."""
    data = open_activations(path)
    settings = merge_sidecars(Overrides(sidecar=sidecar), data=find_sidecar(path), width=data.width)
    widths = f"vectors of width {data.width}" if data.width else "vectors"
    summary = f"{path}: OK. {len(data):,} rows, {data.counts.sum():,} {widths}"

    has_text = {"prompt", "response"} & set(data.columns)
    if not has_text and settings.stage not in ("av_sft", "ar_sft"):
        check_vectors(data, d_model=settings.d_model)
        if tokenizer:
            check_tokenizer(load_tokenizer(tokenizer), settings)
        return f"{summary}, no prompts.{_details(data, settings)}"

    if settings == Sidecar() and data.width:
        load_sidecar(path)  # raises, and says where one belongs
    if not (name := tokenizer or settings.base_model):
        raise InputError(f"no base model is recorded for {path}. Name one with --tokenizer.")
    responses = "response" in data.columns or settings.stage == "av_sft"
    samples = Samples(data, load_tokenizer(name), settings, responses=responses)
    check_samples(samples, max_length=max_length)
    lengths = samples.lengths()
    note = "" if responses or settings.role == "ar" else ", no responses"
    tokens = f"{lengths.sum():,} tokens ({lengths.min()} to {lengths.max()} a row)"
    return f"{summary}, {tokens}{note}.{_details(data, settings)}"


def _details(data: Activations, sidecar: Sidecar) -> str:
    layer = ", ".join(map(str, sidecar.layers or ())) or sidecar.extract_layer
    layer = "not recorded" if layer is None else layer
    lines: dict[str, object] = {
        "layer": f"{layer} of {sidecar.base_model}" if sidecar.base_model else layer
    }
    rows = range(0, len(data), -(-len(data) // NORM_ROWS))
    norms = np.concatenate(
        [np.linalg.norm(data.vectors(row).astype(float), axis=1) for row in rows]
    )
    if len(norms):
        lines["norms"] = f"{norms.min():.4g} to {norms.max():.4g}, median {np.median(norms):.4g}"
        if len(rows) < len(data):
            lines["norms"] = f"{lines['norms']}, in {len(rows):,} of the rows"
    if sidecar.scale_is_set and sidecar.role != "ar":
        lines["injection scale"] = sidecar.injection_scale or "raw"
    lines |= {f"row {data.rows[0]}, {name}": _shown(cell) for name, cell in data.fields(0).items()}
    return "".join(f"\n  {repr(name)[1:-1]}: {value}" for name, value in lines.items())


def _shown(cell: object) -> str:
    """Quoted, so that a cell cannot pass for a line of ours, or steer the terminal."""
    text, half = repr(cell), SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
