"""Imports torch, transformers and Megatron once, and forks for each `warm_python.py` that calls.

A fork is a real process with the caller's arguments, environment and streams. It dies with its
caller. The server ends when its own stdin does.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import warnings
import weakref
from importlib import import_module

import torch

from nla_megatron.compat.devices import import_megatron, stop_dumping_stacks
from nla_megatron.console import silenced

MODELS = "llama qwen2 qwen3 gemma3 gpt2 t5".split()
MODULES = """pytest hypothesis pandas pyarrow.parquet torch.distributed.launcher
torch.distributed.checkpoint transformers.models.auto.tokenization_auto
transformers.models.auto.modeling_auto""".split()
MEGATRON = """megatron.core.inference.engines megatron.core.models.T5 megatron.training.models.gpt
nla_megatron.models.layer_specs""".split()


def preload():
    # On a GPU, importing Megatron starts CUDA, which does not survive a fork.
    megatron = [] if torch.cuda.is_available() else MEGATRON
    if megatron:
        import_megatron()
        # As if a role had been loaded, which `install()` must be able to follow.
        import_module("nla_megatron.models.megatron_args").megatron_parser()
    with silenced():
        for module in (
            MODULES + megatron + [f"transformers.models.{name}.modeling_{name}" for name in MODELS]
        ):
            import_module(module)
    stop_dumping_stacks()  # as a command does when it imports Megatron's engine itself
    for finalizer in weakref.finalize._registry:  # torch's, which unregister its operators
        finalizer.atexit = False
    gc.freeze()


def serve(listener):
    """Return, in a new process, for each caller."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        caller, _ = listener.accept()
        with warnings.catch_warnings(action="ignore"):  # of jemalloc's thread, which expects forks
            pid = os.fork()
        if not pid:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return caller
        caller.close()
    os._exit(0)


def fork_for(caller):
    """Return the caller's arguments in a process like its own, which this one then watches."""
    _, streams, _, _ = socket.recv_fds(caller, 1, 3)
    with caller.makefile() as lines:
        request = json.loads(lines.readline())
    ended, alive = os.pipe()
    if pid := os.fork():
        for descriptor in (alive, *streams):
            os.close(descriptor)
        watch(pid, caller, ended)
    caller.close()
    os.setsid()
    os.register_at_fork(after_in_child=lambda: os.dup2(ended, alive))
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.modules["torch"].seed()  # or all ranks would agree by accident
    return request["argv"]


def watch(pid, caller, ended):
    try:
        caller.sendall(b"%d\n" % pid)
        if caller in select.select([caller, ended], [], [])[0]:
            os.killpg(pid, signal.SIGKILL)
        caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def run_as_python(first, *rest):
    if first == "-u":
        sys.stdout.reconfigure(write_through=True, line_buffering=True)
        first, *rest = rest
    if first == "-m":
        sys.argv, sys.path[0] = list(rest), ""
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(first)  # noqa: PTH120
        runpy.run_path(first, run_name="__main__")


def exit_quickly():
    """Exit as Python does, but free no module: that would copy most of the shared pages."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    listener = socket.socket(fileno=int(sys.argv[1]))
    preload()
    try:
        run_as_python(*fork_for(serve(listener)))
    except SystemExit as stop:
        if stop.code:
            raise
    if not torch.cuda.is_available():  # on a GPU, freeing graphs and groups is worth testing
        exit_quickly()
