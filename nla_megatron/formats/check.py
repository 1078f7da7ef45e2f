"""Finding every bad row before the first step."""

from collections.abc import Callable

import numpy as np

from nla_megatron.errors import InputError
from nla_megatron.formats.activations import VECTOR, Activations, RowError, open_activations
from nla_megatron.formats.prompts import check_tokenizer, load_tokenizer
from nla_megatron.formats.samples import Samples
from nla_megatron.formats.sidecar import Sidecar, find_sidecar, load_sidecar

ROWS_SHOWN = 5


def check_file(
    path: str,
    *,
    tokenizer: str | None = None,
    sidecar: str | None = None,
    max_length: int | None = None,
) -> str:
    """Run the checks that suit the file's stage, and return a line that says what it holds."""
    data = open_activations(path)
    settings = (load_sidecar(sidecar) if sidecar else Sidecar()).over(find_sidecar(path))
    widths = f"vectors of width {data.width}" if data.width else "vectors"
    summary = f"{path}: OK. {len(data):,} rows, {data.counts.sum():,} {widths}"

    has_text = {"prompt", "response"} & set(data.columns)
    if not has_text and settings.stage not in ("av_sft", "ar_sft"):
        check_vectors(data, d_model=settings.d_model)
        if tokenizer:
            check_tokenizer(load_tokenizer(tokenizer), settings)
        return f"{summary}, no prompts."

    if settings == Sidecar() and data.width:
        load_sidecar(path)  # raises, and says where one belongs
    if not (name := tokenizer or settings.base_model):
        raise InputError(f"no base model is recorded for {path}. Name one with --tokenizer.")
    responses = "response" in data.columns or settings.stage == "av_sft"
    samples = Samples(data, load_tokenizer(name), settings, responses=responses)
    check_samples(samples, max_length=max_length)
    lengths = samples.lengths()
    note = "" if responses or settings.role == "ar" else ", no responses"
    return f"{summary}, {lengths.sum():,} tokens ({lengths.min()} to {lengths.max()} a row){note}."


def check_samples(samples: Samples, *, max_length: int | None = None) -> None:
    """Raise one `InputError` that names the first bad rows and their causes, if there are any."""
    data, lengths = samples.activations, samples.lengths()
    bad = data.has_bad_vectors(width=samples.sidecar.d_model) | (lengths == 0)
    if max_length is not None:
        bad |= lengths > max_length

    def fail(row: int) -> None:
        raise data.error(
            row,
            f"it has {len(samples[row].tokens)} tokens, over the limit of {max_length}. Nothing is "
            f"truncated: shorten it, or raise --seq-length to {lengths.max()}, the longest row.",
        )

    _report(data, bad, fail)


def check_vectors(data: Activations, *, d_model: int | None = None) -> None:
    """Like `check_samples` for vectors alone: each row needs some, finite and `d_model` wide."""
    if VECTOR not in data.columns:
        raise InputError(f"{data.path} has no column {VECTOR}. It has {', '.join(data.columns)}.")

    def fail(row: int) -> None:
        data.vectors(row, width=d_model)
        raise data.error(row, "it has no vector. Drop the row.")

    _report(data, data.has_bad_vectors(width=d_model) | (data.counts == 0), fail)


def _report(data: Activations, bad: np.ndarray, fail: Callable[[int], None]) -> None:
    rows = np.flatnonzero(bad).tolist()
    if not rows:
        return
    lines = [f"{len(rows):,} of the {len(data):,} rows of {data.path} are bad (rows count from 0):"]
    for row in rows[:ROWS_SHOWN]:
        try:
            fail(row)
        except RowError as error:
            lines.append(str(error))
    if len(rows) > ROWS_SHOWN:
        lines.append(f"... and {len(rows) - ROWS_SHOWN:,} more.")
    raise InputError("\n  ".join(lines))
