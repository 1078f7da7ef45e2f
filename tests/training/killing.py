"""Run a command, and show what a kill at each file operation in its folder would leave.

    killing.py FOLDER copies DESTINATION COMMAND...   copy the folder before each operation
    killing.py FOLDER kill NUMBER COMMAND...          SIGKILL the process before that one

A copy lacks whatever the process has not yet handed to the system, just as a kill would.
"""

import itertools
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from nla_megatron import cli

CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "os.link", "os.chmod"}


def before_each_operation(folder, act):
    numbers, lock, inside = itertools.count(), threading.RLock(), []

    def hook(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (is_write or event in CHANGES) or isinstance(arguments[0], int):
            return
        path = Path(os.fsdecode(arguments[0]))
        if event in ("os.remove", "os.rmdir") and arguments[1] >= 0:  # as rmtree names its files
            path = Path(f"/proc/self/fd/{arguments[1]}").readlink() / path
        # Only these count: Triton's cache, for one, is written by the first run alone.
        if str(path).startswith(str(folder)):
            with lock:
                if not inside and folder.exists():
                    inside.append(True)
                    act(next(numbers))
                    if is_write and arguments[2] & os.O_TRUNC:  # and between opening and writing
                        act(next(numbers), emptied=path)
                    inside.clear()

    sys.addaudithook(hook)


if __name__ == "__main__":
    folder, mode, value, *command = sys.argv[1:]

    def act(number, emptied=None):
        root = Path(folder)
        if mode == "copies":
            root = shutil.copytree(folder, Path(value, f"{number:04d}"), symlinks=True)
        elif number != int(value):
            return
        if emptied:
            (root / emptied.relative_to(folder)).write_bytes(b"")
        if mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)

    before_each_operation(Path(folder), act)
    cli.main(command)
