"""The documents that activations are extracted from: texts, or chats."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nla_megatron.data.chats import CHAT_COLUMNS, Chat, as_chat, chat_column, spelt, tools_of
from nla_megatron.data.corpora import Dataset, find_corpus
from nla_megatron.data.paths import JSON_SUFFIXES, PARQUET_SUFFIXES, split_slice, suffix_of
from nla_megatron.data.row_readers import parquet_rows
from nla_megatron.data.textfiles import is_unicode, json_rows_or_errors, read_lines, read_table_rows
from nla_megatron.errors import InputError

Unit = Literal["line", "paragraph", "file"]


@dataclass(frozen=True)
class Document:
    id: str
    """From the id column, or else the file's name and the document's number in it."""
    text: str
    """For a chat, its JSON."""
    label: str | None = None
    chat: Chat | None = None
    kept: dict[str, Any] = field(default_factory=dict)
    """Those of the columns to keep that its row has."""


def _refuse(error: InputError) -> None:
    raise error


def read_documents(
    path: str | Path,
    *,
    text_column: str = "text",
    label_column: str | None = None,
    id_column: str | None = None,
    unit: Unit = "line",
    config: str | None = None,
    split: str | None = None,
    keep: Sequence[str] = (),
    on_blank: Callable[[str], None] = lambda name: None,
    on_bad: Callable[[InputError], None] = _refuse,
) -> Iterator[Document]:
    """Stream the documents of a corpus. `X@[a:b]` takes a slice of them.

    In plain text, `unit` says what one document is. A blank row is left out, and `on_blank` gets
    its place. So is a bad one, if `on_bad` returns.
    """
    source, chosen = split_slice(path)
    if min(chosen.start or 0, chosen.stop or 0) < 0:
        raise InputError(f"{path}: documents are streamed, so count a slice from the start.")
    corpus = find_corpus(source, config, split)
    other_column = label_column or id_column or next(iter(keep), None)

    def shards() -> Iterator[tuple[Path, Iterable[Any]]]:
        if isinstance(corpus, Dataset):
            yield source, map(_without_padding, corpus)
        else:
            for file in corpus.read:
                yield file, _rows(file, text_column, other_column, unit)

    def document(row: Any, shard: Path, index: int) -> Document | None:
        if isinstance(row, InputError):
            raise row
        where = f"{shard}, row {index}"
        text, chat = _content(row, text_column, where)
        if not text:
            return None
        name = _cell(row, id_column, where) if id_column else f"{shard.name}:{index}"
        label = _cell(row, label_column, where) if label_column else None
        kept = {column: value for column in keep for value in _values_at(row, column)}
        if kept and not is_unicode(json.dumps(kept, ensure_ascii=False, default=str)):
            raise InputError(f"{where}: a column to keep is not valid Unicode. Save it as UTF-8.")
        return Document(name, text, label, chat, kept)

    count, start = 0, chosen.start or 0
    for shard, index, row in ((s, n, row) for s, rows in shards() for n, row in enumerate(rows)):
        try:
            found = document(row, shard, index)
        except InputError as error:
            on_bad(error)
            continue
        if count >= start and (chosen.stop is None or count < chosen.stop):
            if found:
                yield found
            else:
                on_blank(f"{shard.name}:{index}")
        count += found is not None
        if count == chosen.stop:
            break
    if count <= start or (chosen.stop is not None and chosen.stop <= start):
        raise InputError(f"{path} holds no text.")


def document_of(name: str, stored: Any) -> Document:
    """Return a text or a chat that a program gave, as a corpus would."""
    if not isinstance(stored, str | list | tuple | Mapping | np.ndarray):
        raise InputError(f"document {name}: a text or a chat is needed, not {stored!r:.40}.")
    value = list(stored) if isinstance(stored, tuple) else stored
    row = dict(stored) if isinstance(stored, Mapping) else {"text": value}
    # pandas holds the lists of a Parquet file as arrays.
    row |= _without_padding(
        {k: v.astype(object) for k, v in row.items() if isinstance(v, np.ndarray)}
    )
    text, chat = _content(row, "text", f"document {name}")
    if not text:
        raise InputError(f"document {name} is empty.")
    return Document(name, text, chat=chat)


def _rows(path: Path, text_column: str, other_column: str | None, unit: Unit) -> Iterator[Any]:
    suffix = suffix_of(path)
    if suffix in PARQUET_SUFFIXES:
        return map(_without_padding, parquet_rows(path))
    if suffix in JSON_SUFFIXES:
        rows = (each for row in json_rows_or_errors(path) for each in _samples_in(row))
        return ({text_column: row} if isinstance(row, str | list) else row for row in rows)
    if suffix in (".csv", ".tsv"):
        return read_table_rows(path)
    if other_column:
        raise InputError(
            f"{path} is plain text, with no column {other_column!r}. Use JSON Lines or a table."
        )
    return ({text_column: text.strip()} for text in _split(read_lines(path), unit) if text.strip())


def _samples_in(row: Any) -> list[Any]:
    """An Inspect log is one object, whose samples are the rows."""
    is_log = isinstance(row, dict) and "eval" in row and isinstance(row.get("samples"), list)
    return row["samples"] if is_log else [row]


def _without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object the keys of all the others, as nulls that a template would print."""

    def stripped(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.tolist()
        if isinstance(value, dict):
            return {key: stripped(each) for key, each in value.items() if each is not None}
        is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
        return list(map(stripped, value)) if is_nested else value

    return {column: stripped(value) for column, value in row.items()}


def _values_at(row: Any, column: str) -> list[Any]:
    """Return the cell, if the row has it. `a.b` is also the key `b` of the object in `a`."""
    if not isinstance(row, dict):
        return []
    if (own := spelt(column, row)) in row:
        return [row[own]]
    outer, dot, inner = column.partition(".")
    return _values_at(row.get(outer), inner) if dot else []


def _content(row: Any, column: str, where: str) -> tuple[str, Chat | None]:
    """Return a row's text, which is empty if it is blank, and its chat if it is one."""
    cells = row if isinstance(row, dict) else {}
    is_default, column = column == "text", spelt(column, cells)
    if is_default and not (isinstance(own := cells.get(column), str | list) and own):
        column = chat_column(cells) or column
    value = cells.get(column)
    if isinstance(value, str):  # a CSV file must hold a chat as JSON
        is_a_chat = column.lower() in CHAT_COLUMNS and value.lstrip().startswith("[")
        is_a_chat = is_a_chat or (not is_default and _is_json_of_messages(value))
    else:
        is_a_chat = isinstance(value, list) and (not value or isinstance(value[0], dict))
    if not is_a_chat:
        return _cell(row, column, where, required=False), None
    if value in ([], "[]"):
        return "", None
    try:
        chat = as_chat(cells, column)
    except InputError as error:
        raise InputError(f"{where}: {column}: {error}") from None
    return json.dumps([*chat, *tools_of(chat)], sort_keys=True, default=str), chat


def _is_json_of_messages(text: str) -> bool:
    try:
        first = json.loads(text)[0] if text.lstrip().startswith("[") else None
    except (ValueError, IndexError, RecursionError):
        return False
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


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
    if (column := spelt(column, row)) not in row:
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
