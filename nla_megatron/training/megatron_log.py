"""Megatron's thousand lines, kept in a file and out of the user's way."""

import contextlib
import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from nla_megatron.compat.devices import log_as_megatron_does
from nla_megatron.data.atomic import writing

FILE = "megatron.log"

_FIGURES = re.compile(r" iteration +\d+/ *\d+ \||^ validation loss at ")
"""The lines that scripts read."""


@contextlib.contextmanager
def keeping_log(folder: Path | None, *, verbose: bool) -> Iterator[None]:
    """Send what is printed, logged and warned of to `folder`, and if `verbose` to stdout too."""
    handlers, level = logging.root.handlers[:], logging.root.level
    with contextlib.ExitStack() as stack:
        path = folder / FILE if folder else Path(os.devnull)
        with writing(path, lambda: ""):
            path.parent.mkdir(parents=True, exist_ok=True)  # on a node that shares no disk
            file = stack.enter_context(path.open("ab", buffering=0))
        stack.enter_context(contextlib.redirect_stdout(_Router(file, sys.stdout, verbose)))
        log_as_megatron_does()
        logging.captureWarnings(not verbose)
        try:
            yield
        finally:
            logging.captureWarnings(False)
            logging.basicConfig(handlers=handlers, level=level, force=True)


class _Router(io.TextIOBase):
    def __init__(self, file: io.FileIO, stdout: TextIO, verbose: bool) -> None:
        self._file, self._stdout, self._verbose, self._unfinished = file, stdout, verbose, ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            # A full disk is for the next save to report, which may yet find room.
            with contextlib.suppress(OSError, ValueError):
                self._file.write(f"{line}\n".encode(errors="replace"))
            # On a terminal, the progress bar says the same.
            if self._verbose or (_FIGURES.search(line) and not self._stdout.isatty()):
                tqdm.write(line, file=self._stdout)
                self._stdout.flush()
        return len(text)
