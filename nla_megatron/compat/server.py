"""Seams into the processes that Megatron's server spawns, which no patch in the parent reaches."""

import functools
import inspect
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

from nla_megatron.compat.patching import wrap

_FRONT_END = (
    "megatron.core.inference.text_generation_server.dynamic_text_gen_server.text_generation_server"
)


def extend_front_ends(extend: Callable[[Any], None]) -> None:
    """Call `extend(app)`, which must pickle, on the Quart app of each front end to come."""
    vars(import_module(_FRONT_END))["_server_process_worker"] = functools.partial(
        _front_end, extend
    )


@functools.cache
def before_listening(check: Callable[[str | None], None]) -> None:
    """Call `check(host)` before Megatron starts its front ends."""

    def start(original: Any, *args: Any, **kwargs: Any) -> Any:
        check(inspect.signature(original).bind(*args, **kwargs).arguments.get("hostname"))
        return original(*args, **kwargs)

    wrap(f"{_FRONT_END}:start_text_gen_server", start)


def shield_coordinator() -> None:
    """Keep the coordinator through a signal to the process group, so it can stop the engines."""
    _coordinator_class().entrypoint = staticmethod(_coordinator)


def _front_end(extend: Callable[[Any], None], *args: Any, **kwargs: Any) -> None:
    def serve(original: Any, app: Any, config: Any) -> Any:
        extend(app)
        config.loglevel = "WARNING"  # Megatron, or our command, has said where it listens
        # Both Hypercorn and Megatron close the socket, so each needs a descriptor of its own.
        config.bind = [f"fd://{os.dup(int(bind.removeprefix('fd://')))}" for bind in config.bind]
        return original(app, config)

    _end_with_parent()
    wrap(f"{_FRONT_END}:serve", serve)
    import_module(_FRONT_END)._server_process_worker(*args, **kwargs)


def _coordinator(**kwargs: Any) -> None:
    _end_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _coordinator_class().entrypoint(**kwargs)


def _coordinator_class() -> Any:
    from megatron.core.inference.engines.dynamic.coordinator import DataParallelInferenceCoordinator

    return DataParallelInferenceCoordinator


def _end_with_parent() -> None:
    """An orphan would hold the port, and accept requests that nothing will ever answer."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
