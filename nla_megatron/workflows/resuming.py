"""The folder in which an extraction keeps its finished parts until all are there."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nla_megatron.data.atomic import atomic_file, atomic_folder
from nla_megatron.errors import InputError
from nla_megatron.weights.model_source import ModelSource

FORMAT_VERSION = 1


class Unfinished:
    """`OUTPUT.partial`: the `settings` that shape the parts, and the parts."""

    def __init__(self, output: Path, settings: dict[str, Any]) -> None:
        """Check that the job can start or go on. Nothing is written."""
        self.output = output.resolve()
        if self.output.is_file() or (self.output.is_dir() and any(self.output.iterdir())):
            raise InputError(f"{output} already exists. Remove it, or choose another --output.")
        if self.output.is_mount():
            raise InputError(f"{output} is a mount point. Name a new folder inside it.")
        self.folder = self.output.with_name(f"{self.output.name}.partial")
        self._settings = {"the format version": FORMAT_VERSION} | settings
        self._record = self.folder / "settings.json"
        if self.folder.exists():
            self._check_settings()

    def start(self) -> None:
        if not self.folder.exists():
            with atomic_folder(self.folder) as scratch:
                (scratch / self._record.name).write_text(json.dumps(self._settings, indent=1))

    def part(self, number: int) -> Path:
        return self.folder / f"part-{number:06d}.parquet"

    def save(self, number: int, table: pa.Table) -> None:
        with atomic_file(self.part(number)) as scratch:
            pq.write_table(table, scratch, use_dictionary=False)

    @contextmanager
    def finishing(self) -> Iterator[Path]:
        """Yield an empty folder, which becomes the output. Only then are the parts deleted."""
        result = self.folder / "output"
        shutil.rmtree(result, ignore_errors=True)
        result.mkdir()
        yield result
        result.rename(self.output)
        shutil.rmtree(self.folder)

    def _check_settings(self) -> None:
        try:
            earlier = dict(json.loads(self._record.read_text()))
        except (OSError, ValueError, TypeError):
            raise InputError(
                f"{self.folder} is in the way, and is not an unfinished extraction. Move it, or "
                "choose another --output."
            ) from None
        changes = [
            f"{name} was {earlier.get(name)} and is now {value}"
            for name, value in self._settings.items()
            if earlier.get(name) != value
        ]
        if changes:
            raise InputError(
                f"{self.folder} holds an unfinished extraction with other settings: "
                f"{'; '.join(changes)}. Repeat them to resume, or delete it to start again."
            )


def model_checksum(source: ModelSource) -> str:
    """Tell models apart by samples of their files, so that a moved one is still the same."""
    checksum, window = hashlib.sha256(), 1 << 16
    folders = [folder for folder in (source.checkpoint, source.hf_folder) if folder]
    for file in (file for folder in folders for file in sorted(folder.iterdir())):
        if file.suffix in (".safetensors", ".distcp", ".json", ".model"):
            size = file.stat().st_size
            with file.open("rb") as stream:
                for start in range(0, size, max(size // 16, window)):
                    stream.seek(start)
                    checksum.update(stream.read(window))
    return checksum.hexdigest()[:12]
