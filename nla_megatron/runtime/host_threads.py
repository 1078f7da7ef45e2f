"""Keeping torch's pool of CPU threads out of the way of a process that feeds a GPU."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def one_host_thread() -> Iterator[None]:
    """After each small operation the pool would spin on every core, which others need."""
    threads = torch.get_num_threads()
    if torch.cuda.is_available():
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
