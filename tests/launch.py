"""Real processes for tests: gloo on CPU, NCCL where there is a GPU."""

import atexit
import contextlib
import functools
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
may_start = True
"""False while a test runs that the quick tier leaves out if it starts a process."""


def free_port():
    """Below the range that the kernel hands out, where gloo could take it before it is used."""
    for port in random.SystemRandom().sample(range(20_000, 32_768), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("found no free port")


def skip_in_the_quick_tier():
    if not may_start:
        pytest.skip("starts a process, which the quick tier leaves out")


def environment(**extra):
    skip_in_the_quick_tier()
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # fp32 comparisons need TF32 off, also inside Transformer Engine.
    fixed = {"PYTHONPATH": path, "NVIDIA_TF32_OVERRIDE": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    fixed["OMP_NUM_THREADS"] = "1"  # ranks outnumber cores, and spinning threads starve them
    fixed |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return os.environ | fixed | extra


@functools.cache
def _warm_environment():
    """Start the server, which ends with this process. Its first caller waits for the imports."""
    if "WARM_SOCKET" in os.environ:  # this process is one of its forks
        return {name: os.environ[name] for name in ("WARM_SOCKET", "PYTHON_EXEC")}
    folder = tempfile.mkdtemp(prefix="warm-")
    atexit.register(shutil.rmtree, folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen(64)
        server = subprocess.Popen(
            [sys.executable, "-m", "tests.warm_server", str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=environment(PYTORCH_NVML_BASED_CUDA_CHECK="1"),  # or asking would start CUDA
            pass_fds=[listener.fileno()],
        )
    atexit.register(server.communicate)
    (stand_in := Path(folder, "python")).write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -IS "{ROOT}/tests/warm_python.py" "$@"\n'
    )
    stand_in.chmod(0o700)
    return {"WARM_SOCKET": address, "PYTHON_EXEC": str(stand_in)}  # torchrun's name for it


def interpreter(*, cold=False):
    """Return a Python to run, and what it needs in its environment.

    Importing takes most of a launch, so it is a fork of one that has. Ask for a
    `cold` one to test what is imported or patched, or how Python ends.
    """
    if cold:
        return sys.executable, {}
    return _warm_environment()["PYTHON_EXEC"], _warm_environment()


def torchrun_arguments(nproc, *args, port=None):
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={nproc}"]
    return [*launcher, *rendezvous, *map(str, args)]


def torchrun_command(nproc, *args, port=None):
    return [sys.executable, *torchrun_arguments(nproc, *args, port=port)]


def run(command, *, check=True, timeout=1500, env=None):
    """Run to the end. With `check`, a failure fails the test and shows the output."""
    with subprocess.Popen(
        command,
        env=environment(**env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
            stdout, stderr = process.communicate()
            raise AssertionError(f"timed out:\n{stdout[-3000:]}\n{stderr[-6000:]}") from None
    assert not check or process.returncode == 0, f"{stdout[-3000:]}\n{stderr[-30_000:]}"
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def python(*args, cold=False, env=None, **options):
    executable, needs = interpreter(cold=cold)
    return run([executable, *map(str, args)], env=needs | (env or {}), **options)


def torchrun(nproc, *args, **options):
    return python(*torchrun_arguments(nproc, *args), **options)
