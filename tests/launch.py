"""Real processes for tests: gloo on CPU, NCCL where there is a GPU."""

import contextlib
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def free_port():
    """Below the range that the kernel hands out, where gloo could take it before it is used."""
    for port in random.SystemRandom().sample(range(20_000, 32_768), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("found no free port")


def environment(**extra):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # fp32 comparisons need TF32 off, also inside Transformer Engine.
    fixed = {"PYTHONPATH": path, "NVIDIA_TF32_OVERRIDE": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    fixed["OMP_NUM_THREADS"] = "1"  # ranks outnumber cores, and spinning threads starve them
    fixed |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return os.environ | fixed | extra


def torchrun_command(nproc, *args, port=None):
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={nproc}"]
    return [*launcher, *rendezvous, *map(str, args)]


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
    assert not check or process.returncode == 0, f"{stdout[-3000:]}\n{stderr[-9000:]}"
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def torchrun(nproc, *args, **options):
    return run(torchrun_command(nproc, *args), **options)


def python(*args, **options):
    return run([sys.executable, *map(str, args)], **options)
