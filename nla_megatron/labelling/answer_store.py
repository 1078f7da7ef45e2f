"""Every answer that a labeller has given, kept so that none is paid for twice."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nla_megatron.data.atomic import check_writable
from nla_megatron.errors import InputError, WriteError
from nla_megatron.labelling.instruction import Reply

FORMAT_VERSION = 1

_NO_ANSWER = ("", "failed", "", 0)
_TABLE = f"""
BEGIN;
CREATE TABLE answers (key BLOB PRIMARY KEY, text TEXT, ending TEXT, model TEXT, max_tokens INT);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class AnswerStore:
    """An SQLite file of replies, found by a hash of the prompt and of the labeller's `identity`.

    The token limit is no part of that, so that a higher one asks only for what was cut off.
    """

    def __init__(self, path: Path, identity: Mapping[str, Any], max_tokens: int) -> None:
        self.path, self._max_tokens = path, max_tokens
        self._identity = json.dumps(identity, sort_keys=True)
        check_writable(path)
        with self._reporting():
            self._database = sqlite3.connect(path, timeout=0)
            try:
                self._prepare()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._database.close()

    def key(self, prompt: str) -> bytes:
        return hashlib.sha256(f"{self._identity}\n{prompt}".encode()).digest()[:16]

    def __getitem__(self, prompt: str) -> Reply:
        return Reply(*self._row(prompt)[:3])

    def __contains__(self, prompt: str) -> bool:
        return self._row(prompt) is not _NO_ANSWER

    def is_settled(self, prompt: str) -> bool:
        """False if there is no answer, or if asking again could give a whole one."""
        text, ending, _, max_tokens = self._row(prompt)
        if ending == "length":
            return max_tokens >= self._max_tokens
        # A blank is no verdict on the text: services also send one when they fail.
        return ending == "refused" or (ending == "stop" and bool(text.strip()))

    def add(self, answers: Iterable[tuple[str, Reply]]) -> None:
        rows = [(self.key(p), r.text, r.ending, r.model, self._max_tokens) for p, r in answers]
        with self._reporting(), self._database:
            self._database.executemany("REPLACE INTO answers VALUES (?, ?, ?, ?, ?)", rows)

    def kept(self) -> str:
        return f"Any answers so far are kept in {self.path}, and will not be asked for again."

    def _row(self, prompt: str) -> Any:
        query = "SELECT text, ending, model, max_tokens FROM answers WHERE key = ?"
        with self._reporting():
            return self._database.execute(query, [self.key(prompt)]).fetchone() or _NO_ANSWER

    def _prepare(self) -> None:
        run = self._database.execute
        # This keeps a second run out, and lets the log do without shared memory, which NFS lacks.
        run("PRAGMA locking_mode = EXCLUSIVE")
        [version] = run("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade nla-megatron."
            )
        tables = run("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        if tables != ([("answers",)] if version else []):
            raise InputError(f"{self.path} is another program's database. Change --answers.")
        # A commit then survives a kill without waiting for the disk.
        run("PRAGMA journal_mode = WAL")
        run("PRAGMA synchronous = NORMAL")
        if not version:
            self._database.executescript(_TABLE)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise InputError(f"another run is using {self.path}. Wait for it.") from None
            raise WriteError(f"cannot write {self.path}: {error}.") from None
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"cannot read answers from {self.path}: {error}. Move it, or change --answers."
            ) from None
