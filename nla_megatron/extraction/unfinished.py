"""The folder in which an extraction or a scan keeps its finished parts until all are there."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nla_megatron.console import is_first_rank
from nla_megatron.data.atomic import atomic_folder, check_writable_beside, writing
from nla_megatron.errors import InputError
from nla_megatron.results.parts import PartStore, partial_folder

FORMAT_VERSION = 1


class Unfinished(PartStore):
    """`OUTPUT.partial`: the settings that shape the parts, and the parts."""

    def __init__(self, output: Path, job: str) -> None:
        """Check that the output is free, and can be written. `job` is its name in messages."""
        self.output, self._job = output.resolve(), job
        if self.output.is_file() or (self.output.is_dir() and any(self.output.iterdir())):
            raise InputError(f"{output} already exists. Remove it, or choose another --output.")
        if self.output.is_mount():
            raise InputError(f"{output} is a mount point. Name a new folder inside it.")
        super().__init__(partial_folder(self.output), "{:06d}.parquet")
        self._record = self.folder / "settings.json"
        if is_first_rank():
            check_writable_beside(self.output)

    def expect(self, settings: dict[str, Any]) -> None:
        """Check that the job can start or go on with these settings. Nothing is written."""
        self._settings = json.loads(json.dumps({"the format version": FORMAT_VERSION} | settings))
        if self.folder.exists():
            self._check_settings()

    def start(self, parts: int) -> set[int]:
        """Return the numbers of the parts that are missing."""
        if not self.folder.exists():
            with atomic_folder(self.folder) as scratch:
                (scratch / self._record.name).write_text(json.dumps(self._settings, indent=1))
        return self.missing(range(parts))

    @contextmanager
    def finishing(self) -> Iterator[Path]:
        """Yield an empty folder, which becomes the output. Only then are the parts deleted."""
        result = self.folder / "output"
        shutil.rmtree(result, ignore_errors=True)
        with writing(self.output, self.kept):
            result.mkdir()
            try:
                yield result
                result.rename(self.output)
            finally:
                shutil.rmtree(result, ignore_errors=True)
        shutil.rmtree(self.folder)

    def _check_settings(self) -> None:
        try:
            earlier = dict(json.loads(self._record.read_text()))
        except (OSError, ValueError, TypeError):
            raise InputError(
                f"{self.folder} is in the way, and is not an unfinished {self._job}. Move it, or "
                "choose another --output."
            ) from None
        changes = [
            f"{name} was {earlier.get(name)} and is now {value}"
            for name, value in self._settings.items()
            if earlier.get(name) != value
        ]
        if changes:
            raise InputError(
                f"{self.folder} holds an unfinished {self._job} with other settings: "
                f"{'; '.join(changes)}. Repeat them to resume, or delete it to start again."
            )
