"""Whole processes, timed from outside. Run as a script, this is `nla-megatron` with drawn weights.

A process reports on stdout, as JSON lines: the moments that it marks, and its memory as it goes.
Nothing heavy is imported here, so that each process pays for its own imports alone.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

COMMAND = Path(__file__)
LOADING, LOADED = "loading", "loaded"
"""The marks of a process before it draws a model's weights, and once they are in place."""
LIMIT = "BENCHMARK_GPU_GIB"
"""Names the variable that limits a process's GPU memory."""


class Process:
    """`python SCRIPT ARGUMENTS`. All times are seconds since it was started."""

    def __init__(self, script: Path, *arguments: object) -> None:
        self._start = time.time()
        command = [sys.executable, *map(str, (script, *arguments))]
        self._popen = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.reports: list[dict[str, Any]] = []
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    @property
    def age(self) -> float:
        return time.time() - self._start

    def marked(self, name: str) -> dict[str, Any]:
        """Return the first report with this mark."""
        return next(report for report in self.reports if report["mark"] == name)

    def wait(self) -> float:
        """Return how long it ran."""
        assert self._popen.wait() == 0, f"{self._popen.args} failed"
        seconds = self.age
        self._reader.join()
        return seconds

    def wait_until_healthy(self, url: str) -> None:
        while not _is_healthy(url):
            assert self._popen.poll() is None, "the server did not start"
            time.sleep(0.05)

    def close(self) -> None:
        self._popen.terminate()
        self._popen.wait()

    def _read(self) -> None:
        for line in self._popen.stdout or ():
            if line.startswith('{"mark"'):
                report = json.loads(line)
                self.reports.append(report | {"at": report["at"] - self._start})
            else:
                print(line, end="", flush=True)


@contextlib.contextmanager
def serving(*arguments: object) -> Iterator[tuple[Process, str]]:
    """Run a command that listens on a `--port`. Yield it and its address once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.closing(Process(COMMAND, *arguments, f"--port={port}")) as server:
        server.wait_until_healthy(url := f"http://127.0.0.1:{port}")
        yield server, url


@contextlib.contextmanager
def stopwatch() -> Iterator[list[float]]:
    seconds: list[float] = []
    start = time.perf_counter()
    yield seconds
    seconds.append(time.perf_counter() - start)


def machine() -> str:
    import torch

    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return f"{name}, torch {torch.__version__}"


def mark(name: str | None, **figures: Any) -> None:
    """Report to the `Process` that started this one."""
    sys.__stdout__.write(json.dumps({"mark": name, "at": time.time(), **figures}) + "\n")
    sys.__stdout__.flush()


def mark_loaded() -> None:
    """From here on, also report the host's memory and the GPU's peak, in GiB."""
    import torch

    def watch() -> None:
        while True:
            host, gpu = psutil.Process().memory_info().rss, torch.cuda.max_memory_reserved()
            mark(None, host=host / 2**30, gpu=gpu / 2**30)
            time.sleep(0.1)

    mark(LOADED)
    threading.Thread(target=watch, daemon=True).start()


def limit_memory() -> None:
    import torch

    if LIMIT in os.environ and torch.cuda.is_available():
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(float(os.environ[LIMIT]) * 2**30 / total)


def _is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def _run_command() -> None:
    from nla_megatron import cli
    from nla_megatron.compat.collector import importing
    from nla_megatron.console import speak_as_a_command

    speak_as_a_command()
    with importing():  # as the command itself would import torch
        from weightless import accept_every_rollout, randomize

        from nla_megatron.weights import loading

    def draw(chunks: list[Any], *unused: Any) -> None:
        mark(LOADING)
        randomize(*chunks)
        mark_loaded() if sys.argv[1] == "extract" or LIMIT in os.environ else mark(LOADED)

    if sys.argv[1] == "rl":
        accept_every_rollout()
    limit_memory()
    loading.load_weights = draw
    cli.main()


if __name__ == "__main__":
    _run_command()
