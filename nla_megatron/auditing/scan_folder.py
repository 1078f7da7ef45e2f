"""A scan's folder: written a part at a time, and read a part at a time."""

import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nla_megatron.data.atomic import atomic_file, writing
from nla_megatron.errors import InputError
from nla_megatron.extraction.unfinished import Unfinished
from nla_megatron.results.parts import partial_folder

FORMAT_VERSION = 1
EXPLANATIONS, DOCUMENTS = "explanations.parquet", "documents.parquet"
"""Folders of shards. The two shards of one name are about the same documents."""

SUMMARY, OMISSIONS = "scan.json", "omissions.jsonl"


def _shard(folder: Path, table: str, number: int) -> Path:
    return folder / table / f"part-{number:06d}.parquet"


class UnfinishedScan(Unfinished):
    """`OUTPUT.partial` is laid out as the output is, and becomes it by one rename."""

    def __init__(self, output: Path) -> None:
        super().__init__(output, "scan")

    def file(self, number: int) -> Path:
        return _shard(self.folder, EXPLANATIONS, number)

    def save(self, number: int, documents: pa.Table, explanations: pa.Table) -> None:
        """The explanations come second, since they are what marks a part as done."""
        with self.saving(number) as last:
            with atomic_file(_shard(self.folder, DOCUMENTS, number)) as first:
                pq.write_table(documents, first, compression="zstd")
            pq.write_table(explanations, last, compression="zstd")

    def finish(self, summary: dict[str, Any], omitted: Iterable[tuple[str, str]]) -> None:
        with writing(self.output, self.kept):
            with (self.folder / OMISSIONS).open("w") as file:
                for reason, name in omitted:
                    line = {"format_version": FORMAT_VERSION, "document": name, "reason": reason}
                    print(json.dumps(line), file=file)
            (self.folder / SUMMARY).write_text(json.dumps(summary, indent=1))
            for scratch in self.folder.glob("*/.*.partial"):  # what a kill left
                shutil.rmtree(scratch)
            self.folder.rename(self.output)
        (self.output / self._record.name).unlink()


class FinishedScan:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.summary = json.loads((folder / SUMMARY).read_text())
            version = int(self.summary["format_version"])
        except (OSError, ValueError, LookupError, TypeError):
            if partial_folder(folder.resolve()).exists() or folder.suffix == ".partial":
                raise InputError(f"{folder} is not finished. Repeat its `scan` command.") from None
            raise InputError(f"{folder} is not a scan: it has no readable {SUMMARY}.") from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade nla-megatron."
            )
        self.parts = range(self.summary["parts"])
        self.samples: int = self.summary["settings"]["samples"]
        self.group_columns: list[str] = [*self.summary["settings"]["keep"], "corpus"]

    def explanations(self, part: int, columns: Sequence[str] | None = None) -> pa.Table:
        """Rows are in the order of document, position and sample."""
        return read_shard(_shard(self.folder, EXPLANATIONS, part), columns)

    def documents(self, part: int, columns: Sequence[str] | None = None) -> pa.Table:
        return read_shard(_shard(self.folder, DOCUMENTS, part), columns)


def read_shard(path: Path, columns: Sequence[str] | None) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path}, a part of the scan: {error}") from None
