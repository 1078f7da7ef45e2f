"""Make the machine at hand look like what Megatron expects: one GPU for each rank."""

import faulthandler
import functools
import logging
import os
import signal
import socket
import sys
import threading
import warnings

import torch

from nla_megatron.compat.collector import importing
from nla_megatron.compat.gloo import wait_for_gloo_at_exit
from nla_megatron.compat.launcher import from_every_rank
from nla_megatron.compat.repairs import read_flag_help_once
from nla_megatron.compat.version import SCRIPT_VERSIONS, require_megatron
from nla_megatron.console import remark, silenced

_DUMPS_STACKS = "megatron.core.inference.data_parallel_inference_coordinator.coordinator"
"""Importing it makes Ctrl-C and SIGTERM print the stack, in any process."""


def stop_dumping_stacks() -> None:
    """Call this after an import that brings in `_DUMPS_STACKS`."""
    faulthandler.unregister(signal.SIGINT)
    faulthandler.unregister(signal.SIGTERM)


@functools.cache
def prepare_machine() -> None:
    """Import Megatron, and run it on CPU or on shared GPUs if it must. Call this first."""
    share_gpus_if_needed()
    wait_for_gloo_at_exit()
    import_megatron()
    if not torch.cuda.is_available():
        remark("no GPU found, so Megatron runs on CPU over gloo.")


@functools.cache
def import_megatron() -> None:
    """Import it quietly. Unlike the rest of `prepare_machine`, this is the same on every rank."""
    level, handlers = logging.root.level, logging.root.handlers[:]
    was_imported = _DUMPS_STACKS in sys.modules
    # Importing prints a page about optional packages, and a quarter of its time is collection.
    with silenced(), importing():
        require_megatron("nla-megatron", SCRIPT_VERSIONS)
        if torch.cuda.is_available():
            _hash_triton_meanwhile()
            import megatron.training  # noqa: F401
        else:
            from nla_megatron.compat.cpu import run_megatron_on_cpu

            run_megatron_on_cpu()
        read_flag_help_once()
    _forget_failed_imports()
    if _DUMPS_STACKS in sys.modules and not was_imported:
        stop_dumping_stacks()
    # The import also sends all logs to stdout, where a command's results go.
    logging.root.setLevel(level)
    logging.root.handlers[:] = handlers
    # Megatron's ordinary use of torch sets these off, on every rank and in every run.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings("ignore", category=UserWarning, module="torch.distributed.checkpoint")
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")


@functools.cache
def share_gpus_if_needed() -> int:
    """With more local ranks than GPUs, put several on each, over real NCCL. Return how many.

    NCCL refuses two ranks of one host on one GPU, so each rank claims to be a host of its own.
    """
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if not (torch.cuda.is_available() and gpus < ranks):
        return 1
    os.environ["LOCAL_RANK"] = str(index := int(os.environ["LOCAL_RANK"]) % gpus)
    # A scheduler may show each rank one GPU of its own, so only the cards can tell.
    cards = from_every_rank("card", mine := str(torch.cuda.get_device_properties(index).uuid))
    if len(set(cards)) < len(cards):
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.environ['RANK']}"
        if ranks == len(cards):
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        shared = f"{len(cards)} ranks share {len(set(cards))} GPU(s) over NCCL"
        remark(f"{shared}. Results are exact, but it is slow.")
    return cards.count(mine)


def order_gpu_work() -> None:
    """Megatron demands this under tensor and context parallelism, before CUDA starts."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def log_as_megatron_does() -> None:
    """Set logging up the way that a pretrain script expects of importing Megatron."""
    from megatron.training.log_handler import CustomHandler

    logging.basicConfig(handlers=[CustomHandler()], level=logging.INFO, force=True)
    for chatty in ("httpx", "httpx2"):
        logging.getLogger(chatty).setLevel(logging.WARNING)


def device() -> torch.device:
    """Return this rank's device."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def to_device(tensor: torch.Tensor) -> torch.Tensor:
    """Queue a copy of a CPU tensor to this rank's device, and do not wait for it."""
    if not torch.cuda.is_available():
        return tensor
    return tensor.contiguous().pin_memory().to(device(), non_blocking=True)


def is_before_ampere() -> bool:
    """Such a GPU has no bf16, and flash attention does not run on it."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)


def has_transformer_engine() -> bool:
    from megatron.core.extensions.transformer_engine import HAVE_TE

    return bool(HAVE_TE) and torch.cuda.is_available()


def _forget_failed_imports() -> None:
    """Megatron keeps the errors of optional imports. Their tracebacks would keep every caller's
    variables for good, and with them the first model that a program loads.
    """
    modules = [each for name, each in sys.modules.copy().items() if name.startswith("megatron.")]
    for value in (value for module in modules for value in vars(module).values()):
        while issubclass(type(value), BaseException):
            value.__traceback__, value = None, value.__context__


def _hash_triton_meanwhile() -> None:
    """Before its first kernel, Triton takes most of a second to hash its own library."""
    from triton.runtime import cache

    if work := getattr(cache, "triton_key", None):
        threading.Thread(target=work).start()
