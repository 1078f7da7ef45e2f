"""Keeping Python's garbage collector away from what imports make: a million objects that stay."""

import contextlib
import gc
from collections.abc import Iterator

from nla_megatron.console import is_command


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause collection. A command, whose process is ours, never looks at those objects again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        if is_command():
            gc.freeze()
        gc.set_threshold(*thresholds)
