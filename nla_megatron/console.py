"""What commands tell the user. It goes to stderr, so that stdout holds results alone."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print one line, once for the whole job."""
    if is_first_rank():
        print(f"nla-megatron: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hide what Megatron prints, logs and warns of, short of errors."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
