"""The documents that activations are extracted from: plain text, JSON Lines or Parquet."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal

from nla_megatron.data.paths import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    list_shards,
    split_slice,
    suffix_of,
)
from nla_megatron.data.row_readers import parquet_rows
from nla_megatron.data.textfiles import is_unicode, read_json_rows, read_lines
from nla_megatron.errors import InputError

Unit = Literal["line", "paragraph", "file"]

_SUFFIXES = (*PARQUET_SUFFIXES, *JSON_SUFFIXES, ".txt", ".md")


@dataclass(frozen=True)
class Document:
    id: str
    """From the id column, or else the file's name and the document's number in it."""
    text: str
    label: str | None = None


def read_documents(
    path: str | Path,
    *,
    text_column: str = "text",
    label_column: str | None = None,
    id_column: str | None = None,
    unit: Unit = "line",
) -> Iterator[Document]:
    """Stream the documents of a file or a folder of shards. `X@[a:b]` takes a slice of them.

    In plain text, `unit` says what one document is. Blank documents are left out.
    """
    source, chosen = split_slice(path)
    if min(chosen.start or 0, chosen.stop or 0) < 0:
        raise InputError(f"{path}: documents are streamed, so count a slice from the start.")
    shards = list_shards(source, _SUFFIXES)

    def documents() -> Iterator[Document]:
        for shard in shards:
            for index, row in enumerate(_rows(shard, text_column, label_column or id_column, unit)):
                where = f"{shard}, row {index}"
                if text := _cell(row, text_column, where, required=False):
                    name = _cell(row, id_column, where) if id_column else f"{shard.name}:{index}"
                    yield Document(
                        name, text, _cell(row, label_column, where) if label_column else None
                    )

    found = False
    for document in islice(documents(), chosen.start, chosen.stop):
        found = True
        yield document
    if not found:
        raise InputError(f"{path} holds no text.")


def _rows(path: Path, text_column: str, other_column: str | None, unit: Unit) -> Iterator[Any]:
    suffix = suffix_of(path)
    if suffix in PARQUET_SUFFIXES:
        return parquet_rows(path)
    if suffix in JSON_SUFFIXES:
        return ({text_column: row} if isinstance(row, str) else row for row in read_json_rows(path))
    if suffix in (".csv", ".tsv"):
        raise InputError(f"{path}: save a table as JSON Lines or Parquet, or its text as .txt.")
    if other_column:
        raise InputError(
            f"{path} is plain text, with no column {other_column!r}. Use JSON Lines or Parquet."
        )
    return ({text_column: text.strip()} for text in _split(read_lines(path), unit) if text.strip())


def _split(lines: Iterator[str], unit: Unit) -> Iterator[str]:
    lines = (line.rstrip() + "\n" for line in lines)  # editors add and strip trailing spaces
    if unit == "line":
        return lines
    if unit == "paragraph":
        return ("".join(group) for _, group in groupby(lines, str.isspace))
    return iter(["".join(lines)])


def _cell(row: Any, column: str, where: str, *, required: bool = True) -> str:
    if not isinstance(row, dict):
        raise InputError(f"{where}: {row!r:.40} is neither an object nor text.")
    if column not in row:
        raise InputError(f"{where}: there is no column {column!r}. It has {', '.join(row)}.")
    value = row[column]
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, list | dict):
        raise InputError(f"{where}: {column} must be text, not {value!r:.40}.")
    if isinstance(value, float):  # pandas makes NaN of a gap, and floats of the ids around it
        value = None if math.isnan(value) else str(value).removesuffix(".0")
    text = "" if value is None else str(value)
    if not is_unicode(text):
        raise InputError(f"{where}: {column} is not valid Unicode. Save it as UTF-8.")
    if required and not text.strip():
        raise InputError(f"{where}: {column} is empty. Fill it in, or drop the row.")
    return text if text.strip() else ""
