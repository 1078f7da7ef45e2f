"""When one rank fails, end them all at once and say why.

torchrun ends a node's ranks when one of them exits, so a failing rank must exit without waiting
in NCCL's teardown. Other nodes would wait for NCCL's time-out. For them, each rank blocks a thread
on a message from the previous rank: it gets a farewell, a failure to pass on, or a closed socket.
"""

import atexit
import contextlib
import datetime
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from nla_megatron.compat.launcher import attempt_store
from nla_megatron.console import say
from nla_megatron.errors import USER_ERRORS, Stopped

_MESSAGE_BYTES = 4096
_ring: Any = None


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Surround a command, so that an error in it ends the whole job."""
    try:
        watch_other_nodes()
        yield
    except Stopped as stop:
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt as interrupt:
        say(" ".join(["stopped.", *getattr(interrupt, "__notes__", ())]).strip())
        sys.exit(130)
    except SystemExit as leaving:
        if leaving.code and _ring is not None:
            fail(leaving)
        raise
    except BaseException as error:  # torch's CheckpointException is no Exception
        fail(error)


def fail(error: BaseException) -> NoReturn:
    """Report `error`, and end this process and with it the job."""
    if isinstance(error, USER_ERRORS):
        message = str(error)
    else:
        if "by peer" in str(error):
            time.sleep(5)  # another rank failed first: let its message be the one that ends the job
        traceback.print_exception(error)
        message = f"{type(error).__name__}: {error}"
    several = os.environ.get("WORLD_SIZE", "1") != "1"
    _exit(f"rank {os.environ['RANK']}: {message}" if several else message)


def watch_other_nodes() -> None:
    """Start watching, if torchrun spread the job over nodes. All ranks call this, first thing."""
    ranks = os.environ.get("WORLD_SIZE")
    if ranks != os.environ.get("LOCAL_WORLD_SIZE", ranks):
        watch_other_ranks()


def watch_other_ranks() -> None:
    """Watch on one node too, for a command that does not end at torchrun's SIGTERM."""
    global _ring
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if _ring is not None or size == 1:
        return
    # A group of its own, so that it is there before the job's and still open after it.
    _ring = dist.ProcessGroupGloo(dist.PrefixStore("ring", attempt_store()), rank, size)
    watcher = threading.Thread(target=_watch, args=[(rank - 1) % size], daemon=True)
    watcher.start()
    atexit.register(watcher.join)
    atexit.register(_tell_next_rank, "")


def _watch(rank: int) -> None:
    buffer = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8, device="cpu")
    try:
        _ring.recv([buffer], rank, 0).wait(datetime.timedelta(days=365))
    except RuntimeError:
        _exit(f"rank {rank} was killed, or its node was lost. See that node's output.")
    if message := bytes(buffer.tolist()).rstrip(b"\0").decode(errors="ignore"):
        _exit(message)


def _tell_next_rank(message: str) -> None:
    padded = message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    buffer = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
    with contextlib.suppress(RuntimeError):  # it is gone already
        _ring.send([buffer], (_ring.rank() + 1) % _ring.size(), 0).wait(
            datetime.timedelta(seconds=5)
        )


def _exit(message: str) -> NoReturn:
    sys.stdout.flush()
    print(f"nla-megatron: error: {message}", file=sys.stderr, flush=True)
    if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun repeats this as the root cause, in the last lines of its output.
        with contextlib.suppress(OSError):
            Path(file).write_text(json.dumps({"message": message, "timestamp": int(time.time())}))
    if _ring is not None:
        _tell_next_rank(message)
    os._exit(1)
