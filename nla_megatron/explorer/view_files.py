"""A view from a file that `explain` wrote, and back to JSON Lines or to one HTML file."""

import statistics
import tempfile
from collections.abc import Sequence
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.textfiles import read_json_rows
from nla_megatron.data.vectors import as_rows
from nla_megatron.errors import InputError
from nla_megatron.explorer.protocol import MAX_TOKENS, Row, Source, View
from nla_megatron.explorer.subject import Subject
from nla_megatron.explorer.workbench import view_of
from nla_megatron.explorer.worker import Events
from nla_megatron.pages.text_page import render_page
from nla_megatron.results.records import FORMAT_VERSION, Record, counts_of, in_words, json_line

SAME_VECTORS = 0.999
"""The median cosine above which a file's vectors are the subject's own, but for rounding."""

_ADVICE = "Open the JSON Lines that `explain` or this page wrote."


def open_file(subject: Subject, name: str, content: bytes) -> Events:
    rows = _rows_in(name, content)
    records = [_record(name, number, row) for number, row in enumerate(rows)]
    if not any("explanation" in record or "token" in record for record in records):
        raise InputError(f"{name} has no explanations. {_ADVICE}")
    vectors = _vectors(name, rows, subject.model.architecture.width)
    yield None

    source = subject.source_of(records)
    if vectors is not None and not (source and _are_same(subject, source, records, vectors)):
        source = subject.keep(vectors)
    usual = [record for record in records if not record.get("outlier")]
    figures = {
        figure: statistics.fmean(values)
        for figure in ("cosine", "shuffled_cosine", "mse")
        if (values := [record[figure] for record in usual if figure in record])
    }
    yield view_of(source, records, {"vectors": {"data": name}}) | {
        "figures": figures,
        "words": in_words(_counts(records) | figures),
        "prompt_length": source and source.ids and len(source.ids),
    }


def as_json_lines(subject: Subject, view: View) -> Events:
    """With the vectors, so that `score` can read it. Without them, if they are gone."""
    records = [row.record for row in view.records]
    try:
        if view.source:
            vectors = subject.vectors(view.source, _places(view.source, records)).numpy()
            records = [r | {VECTOR: vector} for r, vector in zip(records, vectors, strict=True)]
    except InputError as error:
        yield {"warning": f"saved without vectors, since {error}"}
    for some in batched(records, 64):
        yield {"text": b"".join(map(json_line, some)).decode()}


def as_html(view: View) -> Events:
    records = [row.record for row in view.records]
    summary: dict[str, Any] = {"vectors": {}} | view.models | _counts(records) | view.figures
    if drawn := sorted({record["temperature"] for record in records if "temperature" in record}):
        temperatures = {"temperature": ", ".join(f"{value:g}" for value in drawn)}
        summary["verbalizer"] = summary.get("verbalizer", {}) | temperatures
    yield {"text": render_page(records, summary)}


def _rows_in(name: str, content: bytes) -> list[Any]:
    if name.lower().endswith((".html", ".htm")):
        raise InputError(f"{name} is a saved page, which a browser opens by itself. {_ADVICE}")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "opened.jsonl")).write_bytes(content)
        try:
            rows = list(islice(read_json_rows(path), MAX_TOKENS + 1))
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from None
    if not rows:
        raise InputError(f"{name} is empty. {_ADVICE}")
    if len(rows) > MAX_TOKENS:
        raise InputError(f"{name} has over {MAX_TOKENS:,} rows, the limit. Open a part of it.")
    return rows


def _record(name: str, number: int, row: Any) -> Record:
    if not isinstance(row, dict):
        raise InputError(f"{name}, row {number}: {row!r:.40} is not an object. {_ADVICE}")
    if str(version := row.get("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise InputError(
            f"{name}, row {number}: its format_version is {version!r:.20}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade nla-megatron."
        )
    try:
        record = Row.of({"row": number} | row).record
    except InputError as error:
        raise InputError(f"{name}, row {number}: {error}") from None
    return {"status": "complete"} | record if "explanation" in record else record


def _vectors(name: str, rows: Sequence[Record], width: int) -> Tensor | None:
    if not any(VECTOR in row for row in rows):
        return None
    found = []
    for number, row in enumerate(rows):
        try:
            if row.get(VECTOR) is None or len(vector := as_rows(row[VECTOR], width)) != 1:
                raise InputError(f"it needs one {VECTOR}, as the other rows have.")
        except InputError as error:
            raise InputError(f"{name}, row {number}: {error}") from None
        found.append(vector)
    return torch.from_numpy(np.concatenate(found))


def _are_same(subject: Subject, source: Source, records: Sequence[Record], vectors: Tensor) -> bool:
    """The same tokens may have been read by another model, or at another block."""
    own = subject.vectors(source, _places(source, records))
    return bool(torch.cosine_similarity(own, vectors).median() > SAME_VECTORS)


def _places(source: Source, records: Sequence[Record]) -> Sequence[int]:
    if source.ids:
        return [record.get("n_raw_tokens", 1) - 1 for record in records]
    return range(len(records))


def _counts(records: Sequence[Record]) -> dict[str, int]:
    return counts_of(record["status"] for record in records if "status" in record)
