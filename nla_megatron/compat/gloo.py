"""Keep gloo from aborting a process that has finished its work.

A gloo worker drops a collective's tensors after the caller has moved on, and needs the GIL for it.
If Python is shutting down by then, the process dies of "terminate called without an active
exception". `destroy_process_group` joins the workers only of groups that nothing refers to, and
Megatron refers to all of its own.
"""

import atexit
import contextlib
import time
from pathlib import Path

_PATIENCE_SECONDS = 5


def wait_for_gloo_at_exit() -> None:
    atexit.register(_wait_until_idle)


def _wait_until_idle() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.01)  # gives up the GIL, which wakes a worker that was waiting for it
        if not _any_worker_runs():
            return


def _any_worker_runs() -> bool:
    for status in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            if b"(pt_gloo_runloop) R" in status.read_bytes():
                return True
    return False
