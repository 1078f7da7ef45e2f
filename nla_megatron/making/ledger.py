"""make.json: what a folder is a run of, which steps are done, and how much time they took."""

import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from nla_megatron.console import is_first_rank
from nla_megatron.data.atomic import atomic_file
from nla_megatron.data.checkpoint_folder import TRACKER
from nla_megatron.data.textfiles import read_lines
from nla_megatron.errors import InputError
from nla_megatron.runtime.ranks import by_first_rank

FORMAT_VERSION = 1
FILE = "make.json"


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class Record(_Versioned):
    origin: dict[str, Any]
    """What a continued run must share with its start, by their names in a message."""
    texts: int
    """How many were fitted to the first start's time."""
    done: dict[str, float] = {}
    """For each finished step, the seconds that had been spent when it ended."""
    spent: float = 0.0
    written_at: float = 0.0


class Ledger:
    """Every rank has one, and they agree. Nothing is written before `save`."""

    def __init__(self, folder: Path, origin: dict[str, Any], texts: int, began: float) -> None:
        """`began` is the `time.monotonic()` at which this process started."""
        self._file = folder / FILE
        earlier = by_first_rank(lambda: _earlier(folder, origin))
        self.record = earlier or Record(origin=origin, texts=texts)
        self.is_new, self._zero = earlier is None, began - self.record.spent

    @property
    def spent(self) -> float:
        """Seconds, over all starts. Work that a kill undid does not count."""
        return by_first_rank(lambda: time.monotonic() - self._zero)

    def save(self, *done: str) -> None:
        record: Record = self.record
        record.spent, record.written_at = self.spent, time.time()
        record.done |= dict.fromkeys(done, round(record.spent, 1))
        if is_first_rank():
            with atomic_file(self._file) as scratch:
                scratch.write_text(record.model_dump_json(indent=1) + "\n", "utf-8")


def _earlier(folder: Path, origin: dict[str, Any]) -> Record | None:
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give the name of a folder.")
    if not (folder / FILE).exists():
        if any(not path.name.startswith(".") for path in folder.glob("*")):
            raise InputError(f"{folder} holds files that make did not write. Name a new folder.")
        return None
    record: Record = read_record(folder)
    if changes := [
        f"{name} was {record.origin[name]} and is now {value}"
        for name, value in origin.items()
        if record.origin.get(name, value) != value
    ]:
        raise InputError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. Repeat them to go "
            "on, or choose another --output."
        )
    trackers = [*folder.glob(f"*/{TRACKER}"), *folder.glob(f"*/*/{TRACKER}")]
    saved_at = max((tracker.stat().st_mtime for tracker in trackers), default=0)
    record.spent += max(saved_at - record.written_at, 0)
    return record


def read_record(folder: Path) -> Record:
    text = "".join(read_lines(file := folder / FILE))
    try:
        if _Versioned.model_validate_json(text).format_version > FORMAT_VERSION:
            raise InputError(f"{file} is from a later release. Upgrade nla-megatron.")
        return Record.model_validate_json(text)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        cause = " ".join([".".join(map(str, first["loc"])), first["msg"]]).strip()
        raise InputError(f"cannot read {file}: {cause}.") from None
