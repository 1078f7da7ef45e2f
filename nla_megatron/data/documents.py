"""The documents that activations are extracted from: texts, or chats."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal

from nla_megatron.data.chats import MESSAGES, Chat, as_chat
from nla_megatron.data.corpora import Dataset, find_corpus
from nla_megatron.data.paths import JSON_SUFFIXES, PARQUET_SUFFIXES, split_slice, suffix_of
from nla_megatron.data.row_readers import parquet_rows
from nla_megatron.data.textfiles import is_unicode, read_json_rows, read_lines, read_table_rows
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


def read_documents(
    path: str | Path,
    *,
    text_column: str = "text",
    label_column: str | None = None,
    id_column: str | None = None,
    unit: Unit = "line",
    config: str | None = None,
    split: str | None = None,
) -> Iterator[Document]:
    """Stream the documents of a corpus. `X@[a:b]` takes a slice of them.

    In plain text, `unit` says what one document is. Blank documents are left out.
    """
    source, chosen = split_slice(path)
    if min(chosen.start or 0, chosen.stop or 0) < 0:
        raise InputError(f"{path}: documents are streamed, so count a slice from the start.")
    corpus = find_corpus(source, config, split)

    def shards() -> Iterator[tuple[Path, Iterable[Any]]]:
        if isinstance(corpus, Dataset):
            yield source, corpus
        else:
            for file in corpus.read:
                yield file, _rows(file, text_column, label_column or id_column, unit)

    def documents() -> Iterator[Document]:
        for shard, rows in shards():
            for index, row in enumerate(rows):
                where = f"{shard}, row {index}"
                text, chat = _content(row, text_column, where)
                if text:
                    name = _cell(row, id_column, where) if id_column else f"{shard.name}:{index}"
                    label = _cell(row, label_column, where) if label_column else None
                    yield Document(name, text, label, chat)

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
        rows = read_json_rows(path)
        return ({text_column: row} if isinstance(row, str | list) else row for row in rows)
    if suffix in (".csv", ".tsv"):
        return read_table_rows(path)
    if other_column:
        raise InputError(
            f"{path} is plain text, with no column {other_column!r}. Use JSON Lines or a table."
        )
    return ({text_column: text.strip()} for text in _split(read_lines(path), unit) if text.strip())


def _content(row: Any, column: str, where: str) -> tuple[str, Chat | None]:
    """Return a row's text, which is empty if it is blank, and its chat if it is one."""
    cells = row if isinstance(row, dict) else {}
    if column == "text" and _spelt(column, cells) not in cells and MESSAGES in cells:
        column = MESSAGES
    value = cells.get(_spelt(column, cells))
    try:
        if column == MESSAGES and isinstance(value, str) and value.lstrip().startswith("["):
            value = json.loads(value)  # as a CSV file must hold it
        if value == []:
            return "", None
        if isinstance(value, list) and isinstance(value[0], dict):
            return json.dumps(chat := as_chat(value), sort_keys=True, default=str), chat
    except ValueError as error:
        raise InputError(f"{where}: {column}: {error}") from None
    return _cell(row, column, where, required=False), None


def _split(lines: Iterator[str], unit: Unit) -> Iterator[str]:
    lines = (line.rstrip() + "\n" for line in lines)  # editors add and strip trailing spaces
    if unit == "line":
        return lines
    if unit == "paragraph":
        return ("".join(group) for _, group in groupby(lines, str.isspace))
    return iter(["".join(lines)])


def _spelt(column: str, row: dict[str, Any]) -> str:
    """Return the row's own name for `column`, if just one differs from it in case alone."""
    alike = [] if column in row else [name for name in row if name.lower() == column.lower()]
    return alike[0] if len(alike) == 1 else column


def _cell(row: Any, column: str, where: str, *, required: bool = True) -> str:
    if not isinstance(row, dict):
        raise InputError(f"{where}: {row!r:.40} is neither an object nor text.")
    if (column := _spelt(column, row)) not in row:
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
