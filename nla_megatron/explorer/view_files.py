"""A view from a file that `explain` or the page wrote."""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.textfiles import read_json_rows
from nla_megatron.data.vectors import as_rows
from nla_megatron.errors import InputError
from nla_megatron.explorer.hits import Hit, transcripts_of
from nla_megatron.explorer.protocol import MAX_TOKENS, Checked, Source
from nla_megatron.explorer.subject import Subject
from nla_megatron.explorer.view_format import VIEW_VERSION, Header, Row
from nla_megatron.explorer.views import counts_in, places_of, view_of
from nla_megatron.explorer.worker import Events
from nla_megatron.results.records import FORMAT_VERSION, Record, in_words, with_samples_folded

SAME_VECTORS = 0.999
"""The median cosine above which a file's vectors are the subject's own, but for rounding."""

SAME_VECTORS_IF_NAMED = 0.9
"""The same for a file that names this subject, which may have run in half precision."""

MOST_LINES = 16 * MAX_TOKENS
"""More than a view has rows, since each sample and each hit has a line."""

_ADVICE = "Open the JSON Lines that `explain` or this page wrote."


def open_file(subject: Subject, name: str, content: bytes) -> Events:
    rows = _rows_in(name, content)
    if isinstance(rows[0], dict) and rows[0].keys() >= Hit.model_fields.keys():
        yield {"hits": transcripts_of(_records(name, rows, Hit))}
        return
    records = with_samples_folded(_records(name, rows, Row))
    rows = [row for row in rows if not row.get("sample")]
    if len(records) > MAX_TOKENS:
        raise InputError(f"{name} has over {MAX_TOKENS:,} rows, the limit. Open a part of it.")
    if not any("explanation" in record or "token" in record for record in records):
        raise InputError(f"{name} has no explanations. {_ADVICE}")
    header = _header(name, rows[0])
    is_foreign = header.vectors.id not in (None, subject.identity)
    vectors = _vectors(name, rows, None if is_foreign else subject.model.architecture.width)
    yield None

    source, origin = None if is_foreign else subject.source_of(records), header.vectors.record
    least = SAME_VECTORS_IF_NAMED if header.vectors.id else SAME_VECTORS
    if source and (vectors is None or _cosine(subject, source, records, vectors) > least):
        origin = subject.settings
    elif vectors is not None:
        origin, source = {} if source else origin, subject.keep(vectors)

    typed, length = None, None
    if all("token" in record for record in records):
        text = "".join(record["token"] for record in records)
        typed, length = subject.input_of(text, header.input)
    usual = [record for record in records if not record.get("outlier")]
    figures = {
        figure: statistics.fmean(values)
        for figure in ("cosine", "shuffled_cosine", "mse")
        if (values := [record[figure] for record in usual if figure in record])
    }
    total = source and source.ids and len(source.ids)
    yield view_of(source, records, {"vectors": origin | {"data": name}}, typed) | {
        "makers": header.record["makers"],
        "figures": figures,
        "words": in_words(counts_in(records) | figures),
        "prompt_length": total and min(length or total, total),
    }


def _rows_in(name: str, content: bytes) -> list[Any]:
    if name.lower().endswith((".html", ".htm")):
        raise InputError(f"{name} is a saved page, which a browser opens by itself. {_ADVICE}")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "opened.jsonl")).write_bytes(content)
        try:
            rows = list(islice(read_json_rows(path), MOST_LINES + 1))
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from None
    if not rows:
        raise InputError(f"{name} is empty. {_ADVICE}")
    if len(rows) > MOST_LINES:
        raise InputError(f"{name} has over {MOST_LINES:,} lines, the limit. Open a part of it.")
    return rows


def _records(name: str, rows: Sequence[Any], kind: type[Checked]) -> Iterator[Record]:
    for number, row in enumerate(rows):
        if not isinstance(row, dict):
            raise InputError(f"{name}, row {number}: {row!r:.40} is not an object. {_ADVICE}")
        try:
            _check_version(row, FORMAT_VERSION)
            if row.get("sample") and not number and kind is Row:
                raise InputError("it is a later sample of a vector whose first is missing.")
            record = kind.of({"row": number} | row).record
        except InputError as error:
            raise InputError(f"{name}, row {number}: {error}") from None
        status = {"status": "complete"} if "explanation" in record else {}
        yield status | record | ({"sample": row["sample"]} if row.get("sample") else {})


def _header(name: str, row: Record) -> Header:
    """`explain`'s files have none, and nor have the views that release 0aa81eb saved."""
    try:
        _check_version(header := row.get("view") or {}, VIEW_VERSION)
        return Header.of(header)
    except InputError as error:
        raise InputError(f"{name}, row 0, view: {error}") from None


def _check_version(stored: Any, known: int) -> None:
    if isinstance(stored, dict) and str(found := stored.get("format_version", known)) != str(known):
        raise InputError(
            f"its format_version is {found!r:.20}, and this release reads {known}. "
            "Upgrade nla-megatron."
        )


def _vectors(name: str, rows: Sequence[Record], width: int | None) -> Tensor | None:
    """With no `width`, any will do: another subject's vectors are only kept, to be saved again."""
    if not any(VECTOR in row for row in rows):
        return None
    found = []
    for number, row in enumerate(rows):
        try:
            given = row.get(VECTOR)
            width = width or (len(given) if isinstance(given, list) else 0)
            if given is None or len(vector := as_rows(given, width)) != 1:
                raise InputError(f"it needs one {VECTOR}, as the other rows have.")
        except InputError as error:
            raise InputError(f"{name}, row {number}: {error}") from None
        found.append(vector)
    return torch.from_numpy(np.concatenate(found))


def _cosine(subject: Subject, source: Source, records: Sequence[Record], vectors: Tensor) -> float:
    """The same tokens may have been read by another model, or at another block."""
    own = subject.vectors(source, places_of(source, records))
    return torch.cosine_similarity(own, vectors).median().item()
