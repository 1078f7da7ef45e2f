"""What the user is told. It goes to stderr, so that stdout holds results alone."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

_is_command = ContextVar("is_command", default=False)
_has_bar = ContextVar("has_bar", default=False)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print one line, once for the whole job."""
    if is_first_rank():
        tqdm.write(f"nla-megatron: {message}", file=sys.stderr)  # above any progress bar
        sys.stderr.flush()


def remark(message: str) -> None:
    """Say what a command's user likes to know, and a program that imports us does not ask for."""
    if is_command():
        say(message)


def is_command() -> bool:
    return _is_command.get()


def speak_as_a_command() -> None:
    _is_command.set(True)


@contextlib.contextmanager
def progress(label: str, total: int | None, unit: str, *, done: int = 0) -> Iterator[tqdm]:
    """Yield a bar that shows on one rank, if the work takes a while and is no part of another's."""
    hidden = _has_bar.get() or not is_first_rank()
    options: dict[str, Any] = {"unit": f" {unit}", "delay": 3, "mininterval": 2, "disable": hidden}
    with without_progress(), tqdm(desc=label, total=total, initial=done, **options) as bar:
        yield bar


@contextlib.contextmanager
def without_progress() -> Iterator[None]:
    """Hide the bars of work that is a small part of something longer."""
    outer = _has_bar.set(True)
    try:
        yield
    finally:
        _has_bar.reset(outer)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hide what Megatron prints, logs and warns of, short of errors."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
