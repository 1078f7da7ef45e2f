"""Text and JSON as people save them: any BOM, any line ending, blank lines, compression."""

import codecs
import csv
import json
import lzma
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem
from zstandard import ZstdError

from nla_megatron.data.paths import COMPRESSIONS, suffix_of
from nla_megatron.errors import InputError

_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a text file, each ending in a plain newline but perhaps the last."""
    for number, line in enumerate(_unchecked_lines(path), 1):
        yield _checked(line, path, number)


def _unchecked_lines(path: Path) -> Iterator[str]:
    compression = COMPRESSIONS.get(path.suffix.lower())
    opener = partial(OpenFile, LocalFileSystem(), str(path.absolute()), compression=compression)
    try:
        with opener("rb") as file:
            head = file.read(4)
        encoding = next((e for bom, e in _ENCODINGS.items() if head.startswith(bom)), "utf-8")
        # Undecodable bytes are let through so that the message can name their line.
        with opener("rt", encoding=encoding, errors="surrogateescape") as file:
            for line in file:
                yield line.removeprefix("\ufeff")  # joined files have a BOM in the middle
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, ZstdError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _checked(line: str, path: Path, number: int) -> str:
    if "\0" in line or not is_unicode(line):
        raise InputError(f"{path}, line {number}: not UTF-8 text. Save it as UTF-8.")
    return line


def is_unicode(text: str) -> bool:
    """Say whether `text` is free of lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_json_rows(path: Path) -> Iterator[Any]:
    """Yield the rows of JSON Lines, or of one JSON array, whichever name the file has."""
    for row in json_rows_or_errors(path):
        if isinstance(row, InputError):
            raise row
        yield row


def json_rows_or_errors(path: Path) -> Iterator[Any]:
    """The same, with an `InputError` in the place of a bad line, so that the rest can be read."""
    lines = ((n, line) for n, line in enumerate(_unchecked_lines(path), 1) if line.strip())
    head = list(islice(lines, 2))
    if not _is_one_document(path, [line.strip() for _, line in head]):
        for number, line in chain(head, lines):
            try:
                yield _parse(_checked(line, path, number).rstrip(), path, number)
            except InputError as error:
                yield error
        return
    whole = _parse("".join(read_lines(path)), path, 1)
    is_one_row = not isinstance(whole, list) or (whole and isinstance(whole[0], int | float))
    yield from [whole] if is_one_row else whole


def read_table_rows(path: Path) -> Iterator[dict[str, str]]:
    """Yield the rows of a CSV or TSV file by its header's names. Every cell stays text."""
    csv.field_size_limit(2**31 - 1)
    # A spreadsheet's "CSV" has semicolons in much of the world. The name only breaks a tie.
    header = next(filter(str.strip, read_lines(path)), "")
    delimiter = max("\t,;" if suffix_of(path) == ".tsv" else ",;\t", key=header.count)
    spaced = f"{delimiter} " in header
    reader = csv.reader(read_lines(path), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        rows = (row for row in reader if any(map(str.strip, row)))
        names = [name.strip() for name in next(rows, ())]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise csv.Error(f"two columns are named {repeated[0]!r}")
        for row in rows:
            if any(row[len(names) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header has only {names}")
            yield dict(zip_longest(names, row[: len(names)], fillvalue=""))
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: {error}. Part cells with {delimiter!r}, and put one "
            'that holds that, a line break or a " in double quotes, with its own quotes doubled.'
        ) from None


def _is_one_document(path: Path, head: list[str]) -> bool:
    if not head or not head[0].startswith("["):
        return head[:1] == ["{"]
    if head[0].count("[") != head[0].count("]"):
        return True
    # In JSON Lines, a line that is a list of numbers, or of lists, is one row's vectors.
    return len(head) == 1 and (suffix_of(path) == ".json" or "{" in head[0])


def _parse(text: str, path: Path, number: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {number + error.lineno - 1}, column {error.colno}: not JSON "
            f"({error.msg}). JSON Lines holds one whole JSON object on each line."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {number}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"the key {key!r} appears twice with different values. Keep one.")
        result[key] = value
    return result
