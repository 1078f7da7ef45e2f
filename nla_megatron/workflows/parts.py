"""Work on a file's rows, done and saved a part at a time, so that a kill loses one part at most."""

import contextlib
import io
from collections.abc import Callable, Iterator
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


class Parts:
    """What one model makes of each row. Only rank 0 touches the disk.

    The files are named after the `settings` that shape them, so another run's are never mistaken
    for this one's. They lie in `OUTPUT.partial`, or without an output in the cache.
    """

    def __init__(self, rows: int, output: Path | None, settings: Any) -> None:
        self.slices = [range(at, min(at + PART_ROWS, rows)) for at in range(0, rows, PART_ROWS)]
        self.key = digest(FORMAT_VERSION, settings)
        self._folder: Path | None = None  # one part alone has nothing to resume from
        self._latest: Any = None
        if len(self.slices) > 1:
            cached = cache_root() / "unfinished" / self.key
            self._folder = output.with_name(f"{output.name}.partial") if output else cached

    def make[Role](
        self,
        label: str,
        load: Callable[[], contextlib.AbstractContextManager[Role]],
        work: Callable[[Role, range], Any],
    ) -> Iterator[range]:
        """Yield the rows of each part once it is there. All ranks call this, and exhaust it."""
        missing, total = by_first_rank(self._missing), self.slices[-1].stop
        if done := total - sum(map(len, missing)):
            say(
                f"{label.lower()} goes on from {self._folder}: {done:,} of {total:,} rows are done."
            )
        with (
            load() if missing else contextlib.nullcontext() as role,
            progress(label, total, "rows", done=done) as bar,
        ):
            for rows in self.slices:
                if role is not None and rows in missing:
                    self._save(rows, work(role, rows))
                    bar.update(len(rows))
                yield rows

    def __getitem__(self, rows: range) -> Any:
        if self._folder is None:
            return self._latest
        return torch.load(self._file(rows), weights_only=True)["value"]

    def kept(self) -> str:
        """Say what a failure now would leave."""
        if self._folder is None or not any(self._folder.glob("part-*.pt")):
            return ""
        return f"The finished rows are kept in {self._folder}: repeat the command to go on."

    def delete(self) -> None:
        """Once the output is whole, earlier attempts at it are of no use either."""
        if self._folder and is_first_rank():
            for file in self._folder.glob("part-*.pt"):
                file.unlink()
            with contextlib.suppress(OSError):
                self._folder.rmdir()

    def _file(self, rows: range) -> Path:
        assert self._folder is not None
        return self._folder / f"part-{self.key}-{rows.start:09d}.pt"

    def _missing(self) -> set[range]:
        if self._folder is None:
            return set(self.slices)
        check_writable(self._file(self.slices[0]))
        return {rows for rows in self.slices if not self._file(rows).exists()}

    def _save(self, rows: range, value: Any) -> None:
        if self._folder is None:
            self._latest = value
        elif is_first_rank():
            # Through memory, since torch's own writer hides why a disk refused it.
            torch.save({"format_version": FORMAT_VERSION, "value": value}, data := io.BytesIO())
            with writing(self._folder, self.kept), atomic_file(self._file(rows)) as scratch:
                scratch.write_bytes(data.getbuffer())
