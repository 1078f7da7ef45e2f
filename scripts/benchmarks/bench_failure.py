"""How long a training job outlives the failure of one rank.

python -m scripts.benchmarks.bench_failure [MORE FLAGS OF train]

Four ranks train the tests' tiny model at TP2+SP x PP2, under one torchrun, or under two that stand
for two nodes. The clock runs from the failure until the last of the job's processes has ended.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from nla_megatron import InputError, cli
from tests.launch import environment, free_port, torchrun_command

RANKS, VICTIM = 4, 1
FLAGS = """--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2
--train-iters 1000000 --log-interval 1 --eval-iters 0""".split()
# Not SIGUSR1: once Triton has compiled a kernel, LLVM's handler swallows it.
FAILURES = {"an error": signal.SIGALRM, "SIGKILL": signal.SIGKILL}
MESSAGE = "data.parquet, row 7: failed on purpose"


def train_until_told_to_fail() -> None:
    def fail(*unused: Any) -> None:
        raise InputError(MESSAGE)

    signal.signal(FAILURES["an error"], fail)
    cli.main(["train", *sys.argv[1:]])


def time_failure(log: Path, flags: list[Any], nodes: int, failure: str) -> float:
    from tests.serving.servers import assert_all_end

    port, launchers = free_port(), []
    with log.open("w") as file, contextlib.ExitStack() as stack:
        for node in range(nodes):
            place = [f"--nnodes={nodes}", f"--node-rank={node}"]
            command = torchrun_command(RANKS // nodes, *place, __file__, *flags, port=port)
            env = environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
            launchers.append(psutil.Popen(command, env=env, stdout=file, stderr=subprocess.STDOUT))
            stack.callback(stop, launchers[-1])
        while log.read_text().count("lm loss") < 3:
            assert all(launcher.poll() is None for launcher in launchers), log.read_text()[-6000:]
            time.sleep(0.2)

        ranks = [rank for launcher in launchers for rank in launcher.children()]
        everyone = [*launchers, *ranks, *(p for rank in ranks for p in rank.children(True))]
        [victim] = [rank for rank in ranks if rank.environ().get("RANK") == str(VICTIM)]
        start = time.monotonic()
        victim.send_signal(FAILURES[failure])
        assert_all_end(everyone)
        seconds = time.monotonic() - start
    assert failure != "an error" or f"rank {VICTIM}: {MESSAGE}" in log.read_text()
    return seconds


def stop(launcher: psutil.Popen) -> None:
    if launcher.poll() is None:
        launcher.terminate()


def main() -> None:
    from tests.tiny import save_tiny_data, save_tiny_model

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, data = save_tiny_model(folder / "model"), save_tiny_data(folder / "data.parquet")
        flags = ["--nla-hf-model", model, "--nla-data", data, *FLAGS, *sys.argv[1:]]
        for nodes in (1, 2):
            for failure in FAILURES:
                seconds = time_failure(folder / "log", flags, nodes, failure)
                print(f"{nodes} node(s), {failure}: all ended after {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    train_until_told_to_fail() if "RANK" in os.environ else main()
