"""A process for one command, started early so that its imports overlap the work before it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence

import torch

from nla_megatron.errors import CheckFailed
from nla_megatron.runtime.ranks import by_first_rank

READY = "standing by"


class Standby:
    """Every rank makes one, and together they are a job of their own."""

    def __init__(self, *, shares_cores: bool) -> None:
        environment = dict(os.environ)
        if shares_cores:
            environment["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // 2, 1))
        python = os.environ.get("PYTHON_EXEC", sys.executable)  # as torchrun chooses it
        command = [python, "-m", "nla_megatron.cli.standby"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, bufsize=0
        )

    def wait_until_ready(self) -> None:
        """Or until it has ended, which `wait` reports."""
        assert self._process.stdout
        with self._process.stdout as pipe:
            any(line.strip() == READY.encode() for line in pipe)

    def start(self, command: Sequence[str]) -> None:
        self._name, environment = command[0], {}
        if "RANK" in os.environ:  # torchrun's store holds the keys of make's own job
            port = str(by_first_rank(_free_port))
            environment = {"MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "False"}
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `wait` reports it
            self._process.stdin.write(json.dumps([environment, command]).encode() + b"\n")

    def wait(self) -> None:
        if code := self._process.wait():
            raise CheckFailed(
                f"{self._name} ended with status {code}, for the reason above. Repeat the command "
                "to go on from what was saved."
            )
        by_first_rank(lambda: None)  # wait for the rank that writes the last files

    def close(self) -> None:
        """A command that is under way then saves and stops, as it does if make is killed."""
        assert self._process.stdin
        self._process.stdin.close()

    def join(self) -> None:
        self._process.wait()


@contextlib.contextmanager
def standing_by(count: int, *, shares_cores: bool) -> Iterator[list[Standby]]:
    processes = [Standby(shares_cores=shares_cores) for _ in range(count)]
    try:
        yield processes
    finally:
        for process in processes:
            process.close()
        for process in processes:
            process.join()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
