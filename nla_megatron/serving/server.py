"""Running an engine behind Megatron's OpenAI-compatible server, until a signal stops all ranks."""

import asyncio
import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import socket
import threading
from multiprocessing import forkserver
from typing import TYPE_CHECKING, Any

import psutil
import torch
import torch.distributed as dist

from nla_megatron.compat.server_processes import (
    extend_front_ends,
    fork_instead_of_spawning,
    tie_coordinator,
)
from nla_megatron.compat.types import Controller
from nla_megatron.console import say
from nla_megatron.errors import InputError
from nla_megatron.generation.contract import Contract
from nla_megatron.runtime.alarm import SIGNALS
from nla_megatron.serving.client import API_KEY_VARIABLE
from nla_megatron.serving.front_end import extend_app

if TYPE_CHECKING:
    from nla_megatron.generation.engine import Engine


def prepare_front_ends(contract: Contract, controller: Controller, name: str) -> None:
    """Give our routes to the front ends that Megatron starts from now on, for the model `name`."""
    config, context = controller.model_config, controller.inference_wrapped_model.inference_context
    ranks_a_replica = config.tensor_model_parallel_size * config.pipeline_model_parallel_size
    places = context.max_requests * dist.get_world_size() // ranks_a_replica
    key = os.getenv(API_KEY_VARIABLE)
    extend_front_ends(functools.partial(extend_app, contract, name, places, key))


def warn_if_open(host: str | None) -> None:
    is_loopback = not host or host == "localhost" or host.startswith("127.")
    if not (is_loopback or os.getenv(API_KEY_VARIABLE)):
        say(f"warning: anyone who can reach {host} can use this server. Set {API_KEY_VARIABLE}.")


def check_address(host: str, port: int) -> None:
    """Megatron binds with SO_REUSEPORT, so a second server would take half of a first's work."""
    listen(host, port).close()


def listen(host: str, port: int, family: socket.AddressFamily = socket.AF_INET) -> socket.socket:
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port} ({error}). Choose another.") from None


def start_importing() -> None:
    """Have the server's other processes import what they need while the model loads.

    Spawned, the coordinator and then the front ends would each take as long to start as a rank.
    """
    # Megatron warns of each optional package that is missing.
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    forkserver.set_forkserver_preload([f"{__package__}.preloading"])
    forkserver.ensure_running()


def serve(engine: "Engine", name: str, host: str, port: int) -> None:
    """Serve until SIGTERM or SIGINT reaches any rank. All ranks, on one node, call this."""
    prepare_front_ends(engine.contract, engine.controller, name)
    fork_instead_of_spawning()
    tie_coordinator(shielded=True)  # it is what stops the engines
    engine.keep_ranks_in_step()
    gc.freeze()  # so that the engine's collections, when idle and at the end, take no time
    first_pid = [os.getpid()]
    dist.broadcast_object_list(first_pid, 0)
    first = psutil.Process(*first_pid)
    role = _lead(engine, host, port) if dist.get_rank() == 0 else _follow(engine, first)
    # Not `asyncio.run`, which after a failure would wait for the thread that starts front ends.
    with engine.running():
        asyncio.new_event_loop().run_until_complete(role)


async def _follow(engine: "Engine", first: psutil.Process) -> None:
    """Engines step in lockstep, so none may leave before rank 0 tells them all to, or dies."""
    from megatron.core.inference.engines.dynamic import EngineState

    def pass_on(number: int, frame: Any) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            first.send_signal(number)

    def end_with_first() -> None:
        first.wait()
        if engine.state not in (EngineState.STOPPING, EngineState.STOPPED):
            os._exit(1)

    threading.Thread(target=end_with_first, daemon=True).start()
    for number in SIGNALS:
        signal.signal(number, pass_on)
    await engine.start_listening_to_data_parallel_coordinator()
    await engine.engine_loop_task


async def _lead(engine: "Engine", host: str, port: int) -> None:
    # Before any front end: the coordinator takes its first callers for engines, whatever they are.
    coordinator = await engine.start_listening_to_data_parallel_coordinator()
    signalled = asyncio.Event()
    for number in SIGNALS:  # already, since one front end answers while the others start
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    try:
        url = await asyncio.to_thread(_start_front_ends, engine, coordinator, host, port)
    except RuntimeError:
        # A signal to the process group ends those still starting, and may reach the loop later.
        await asyncio.sleep(0.5)
        if not signalled.is_set():
            raise
    else:
        say(f"serving on {url}")
        await _watch_until(signalled, engine)
    await _stop(engine, coordinator)
    say("stopped.")


async def _watch_until(signalled: asyncio.Event, engine: "Engine") -> None:
    """Raise if the engine or one of this rank's processes ends first."""
    loop, lost_child = asyncio.get_running_loop(), asyncio.Event()
    children = [child.sentinel for child in multiprocessing.active_children()]
    for child in children:
        loop.add_reader(child, lost_child.set)
    waits = [asyncio.create_task(event.wait()) for event in (signalled, lost_child)]
    await asyncio.wait([*waits, engine.engine_loop_task], return_when=asyncio.FIRST_COMPLETED)
    for wait in waits:
        wait.cancel()
    if engine.engine_loop_task.done():
        engine.engine_loop_task.result()
    if not signalled.is_set():
        raise RuntimeError("a front end or the coordinator ended, so the server stops.")
    for child in children:
        loop.remove_reader(child)


def _start_front_ends(engine: "Engine", coordinator: str, host: str, port: int) -> str:
    """Return the server's URL, once they are all warm."""
    from megatron.core.inference.text_generation_server import dynamic_text_gen_server as http

    return http.start_text_gen_server(
        *(coordinator, engine.controller.tokenizer, 0, port),
        hostname=host,
        num_replicas=_front_end_count(),
        block_size_tokens=engine.context.block_size_tokens,
        prefix_caching_coordinator_policy=engine.context.prefix_caching_coordinator_policy,
    )


async def _stop(engine: "Engine", coordinator: str) -> None:
    from megatron.core.inference.engines.dynamic import EngineState
    from megatron.core.inference.inference_client import InferenceClient
    from megatron.core.inference.text_generation_server import dynamic_text_gen_server as http

    await asyncio.to_thread(http.stop_text_gen_server)  # the engine goes on answering meanwhile
    control = InferenceClient(coordinator)
    control.start(connect_timeout_seconds=10)
    control.pause_engines()
    await engine.wait_until(EngineState.PAUSED)
    control.stop_engines()
    await engine.engine_loop_task
    control.shutdown_coordinator()
    await asyncio.to_thread(engine.inference_coordinator_process.join)
    control.stop()


def _front_end_count() -> int:
    """One keeps up with a CPU. Parsing JSON for a GPU takes a few."""
    return min(4, (os.cpu_count() or 1) // 4 or 1) if torch.cuda.is_available() else 1
