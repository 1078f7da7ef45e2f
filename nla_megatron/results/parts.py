"""Long work is saved a part at a time, so that a kill loses one part at most."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from nla_megatron.console import is_first_rank, progress, say
from nla_megatron.data.atomic import atomic_file, check_writable, writing
from nla_megatron.data.disk_cache import cache_root, digest
from nla_megatron.runtime.ranks import by_first_rank

FORMAT_VERSION = 1
PART_ROWS = 1024
"""Enough to keep the engine's batch full for most of each part."""


def partial_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def in_parts(rows: int) -> list[range]:
    return [range(at, min(at + PART_ROWS, rows)) for at in range(0, rows, PART_ROWS)]


class PartStore:
    """A folder of numbered files, each of which appears whole or not at all."""

    def __init__(self, folder: Path, name: str) -> None:
        """`name` is formatted with a part's number."""
        self.folder, self._name = folder, f"part-{name}"

    def file(self, number: int) -> Path:
        return self.folder / self._name.format(number)

    def missing(self, numbers: Iterable[int]) -> set[int]:
        check_writable(self.file(0))
        return {number for number in numbers if not self.file(number).exists()}

    @contextlib.contextmanager
    def saving(self, number: int) -> Iterator[Path]:
        with writing(self.folder, self.kept), atomic_file(self.file(number)) as scratch:
            yield scratch

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Surround the long work, so that Ctrl-C says what is kept."""
        try:
            yield
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(self.kept())
            raise

    def kept(self) -> str:
        """Say what a failure now would leave."""
        if not any(self.file(0).parent.glob("part-*")):
            return ""
        return f"The finished rows are kept in {self.folder}: repeat the command to go on."

    def delete(self) -> None:
        """Once the output is whole, the parts of earlier attempts are of no use either."""
        for file in self.folder.glob("part-*"):
            file.unlink()
        with contextlib.suppress(OSError):
            self.folder.rmdir()


class Parts[Value]:
    """What one model makes of each slice of a file's rows. Only rank 0 touches the disk.

    The files are named after the `settings` that shape them, so another run's are never mistaken
    for this one's. They lie in `OUTPUT.partial`, or without an output in the cache.
    """

    def __init__(self, slices: Sequence[range], output: Path | None, settings: Any) -> None:
        self.slices, self.key = slices, digest(FORMAT_VERSION, settings)
        folder = partial_folder(output) if output else cache_root() / "unfinished" / self.key
        self.store = PartStore(folder, f"{self.key}-{{:09d}}.pt")
        # A short job that only prints has nothing to resume, and needs no cache to write in.
        self._memory: dict[range, Value] | None = None if output or len(slices) > 1 else {}

    def make[Role](
        self,
        label: str,
        load: Callable[[], contextlib.AbstractContextManager[Role]],
        work: Callable[[Role, range], Value],
        then: Callable[[range], None] = lambda rows: None,
    ) -> None:
        """Do what is missing, and call `then` for each slice once it is there. All ranks do."""
        missing, total = by_first_rank(self._missing), self.slices[-1].stop
        if done := sum(len(rows) for rows in self.slices if rows.start not in missing):
            folder = self.store.folder
            say(f"{label.lower()} goes on from {folder}: {done:,} of {total:,} rows are done.")
        with (
            self.store.filling(),
            load() if missing else contextlib.nullcontext() as role,
            progress(label, total, "rows", done=done) as bar,
        ):
            for rows in self.slices:
                if role is not None and rows.start in missing:
                    self._save(rows, work(role, rows))
                    bar.update(len(rows))
                then(rows)

    def __getitem__(self, rows: range) -> Value:
        """On rank 0."""
        if self._memory is not None:
            return self._memory[rows]
        return torch.load(self.store.file(rows.start), weights_only=True)["value"]

    def on_every_rank(self, rows: range) -> Value:
        return by_first_rank(lambda: self[rows])

    def _missing(self) -> set[int]:
        starts = {rows.start for rows in self.slices}
        return self.store.missing(starts) if self._memory is None else starts

    def _save(self, rows: range, value: Value) -> None:
        if self._memory is not None:
            self._memory[rows] = value
        elif is_first_rank():
            # Through memory, since torch's own writer hides why a disk refused it.
            torch.save({"format_version": FORMAT_VERSION, "value": value}, data := io.BytesIO())
            with self.store.saving(rows.start) as scratch:
                scratch.write_bytes(data.getbuffer())
