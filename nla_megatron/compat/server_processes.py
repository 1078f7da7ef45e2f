"""Seams into Megatron's server, and into the processes it spawns, which no other patch reaches."""

import functools
import gc
import inspect
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from nla_megatron.compat.patching import find, override, overriding, wrap

_SERVER = "megatron.core.inference.text_generation_server.dynamic_text_gen_server"
_FRONT_END = f"{_SERVER}.text_generation_server"
_COORDINATOR = "megatron.core.inference.engines.dynamic.coordinator"
_PROCESS = f"{_COORDINATOR}:DataParallelInferenceCoordinator"

type Extend = Callable[[Any, Callable[[], bool]], None]
"""Takes a front end's Quart app, and a test of whether all front ends have been extended."""


def fork_instead_of_spawning() -> None:
    """Start the coordinator and the front ends from multiprocessing's fork server."""
    context = multiprocessing.get_context("forkserver")
    forking = SimpleNamespace(**vars(multiprocessing) | {"get_context": lambda method: context})
    override(find(_FRONT_END), _SERVER_PROCESS_CONTEXT=context)
    override(find(_COORDINATOR), multiprocessing=forking)


def extend_front_ends(extend: Extend) -> None:
    """Call `extend`, which must pickle, in each front end to come. Their start waits for it."""
    override(find(_FRONT_END), _server_process_worker=functools.partial(_front_end, extend))
    _start_front_ends_together()


@functools.cache
def _start_front_ends_together() -> None:
    def start(original: Any, *args: Any, **kwargs: Any) -> Any:
        module, call = find(_FRONT_END), inspect.signature(original).bind(*args, **kwargs)
        call.arguments["tokenizer"] = _Pickled(call.arguments["tokenizer"])
        # Nothing is ever sent. The front ends see the pipe close.
        watched, held = multiprocessing.Pipe(duplex=False)
        worker = functools.partial(module._server_process_worker, watched)
        with watched, held, overriding(module, _server_process_worker=worker):
            return original(*call.args, **call.kwargs)

    wrap(f"{_FRONT_END}:start_text_gen_server", start)


class _Pickled:
    """Arrives in another process as the thing itself, which is pickled once for all of them."""

    def __init__(self, thing: Any) -> None:
        self._bytes = pickle.dumps(thing)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


def replace_routes(app: Any, *, completions: Callable[..., Any], chat: Callable[..., Any]) -> None:
    """Answer at the addresses of Megatron's two routes with these."""
    for stock, route in (
        (find(f"{_SERVER}.endpoints.completions:completions"), completions),
        (find(f"{_SERVER}.endpoints.chat_completions:chat_completions"), chat),
    ):
        [name] = [name for name, view in app.view_functions.items() if view is stock]
        app.view_functions[name] = route


@functools.cache
def before_listening(check: Callable[[str | None], None]) -> None:
    """Call `check(host)` before Megatron starts its front ends."""

    def start(original: Any, *args: Any, **kwargs: Any) -> Any:
        check(inspect.signature(original).bind(*args, **kwargs).arguments.get("hostname"))
        return original(*args, **kwargs)

    wrap(f"{_FRONT_END}:start_text_gen_server", start)


def tie_coordinator(*, shielded: bool) -> None:
    """End the coordinator with its rank. `shielded`, it outlives a signal to the process group."""
    override(find(_PROCESS), entrypoint=staticmethod(functools.partial(_coordinator, shielded)))


def _front_end(extend: Extend, all_started: Connection, *args: Any) -> None:
    *settings, ready = args  # Megatron would report on it as soon as the socket is bound

    def serve(original: Any, app: Any, config: Any) -> Any:
        extend(app, all_started.poll)
        with ready:
            ready.send(True)
        config.loglevel = "WARNING"  # Megatron, or our command, has said where it listens
        # Both Hypercorn and Megatron close the socket, so each needs a descriptor of its own.
        config.bind = [f"fd://{os.dup(int(bind.removeprefix('fd://')))}" for bind in config.bind]
        return original(app, config)

    _end_with_parent()
    wrap(f"{_FRONT_END}:serve", serve)
    wrap("hypercorn.asyncio.tcp_server:TCPServer._read_data", _read_until_closed)
    find(_FRONT_END)._server_process_worker(*settings)


async def _read_until_closed(original: Any, connection: Any) -> None:
    await original(connection)
    # Hypercorn would hold the socket and its tasks until the keep-alive time, 30 s, is up.
    await connection.idle_task.stop()


def _coordinator(shielded: bool, **kwargs: Any) -> None:
    _end_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM) if shielded else ():
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # or leaving takes seconds, to walk all that importing Megatron made
    find(_PROCESS).entrypoint(**kwargs)


def _end_with_parent() -> None:
    """An orphan would hold the port, and accept requests that nothing will ever answer."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
