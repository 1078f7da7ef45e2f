"""Run unmodified Megatron on CPU, by answering its CUDA calls with the CPU's equivalents.

`torch.cuda.is_available()` stays false. Nothing here is imported on a machine with a GPU.
"""

import collections
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._device import _device_constructors

from nla_megatron.compat.patching import override, skip, wrap
from nla_megatron.compat.version import COMMAND_VERSIONS, megatron_version

_FACTORIES = """arange as_tensor empty empty_like eye full full_like ones ones_like rand randint
randn randperm tensor zeros zeros_like""".split()


def run_megatron_on_cpu() -> None:
    """Import Megatron, which probes for CUDA as it loads, and then patch it and torch."""
    with mock.patch.object(torch, "compile", _uncompiled):  # saves a quarter of the import
        import megatron.training  # noqa: F401
    # Compiling Megatron's fusions for CPU takes minutes, and a C++ compiler.
    torch.compiler.set_stance("force_eager")
    _place_tensors_on_cpu()
    _answer_device_calls()
    _skip_gpu_start_up()
    wrap("torch.distributed:all_gather", _all_gather_unequal)
    wrap("torch.distributed:reduce_scatter", _reduce_scatter_unequal)
    wrap("megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu", _moved_to_cpu)


def _uncompiled(function: Any = None, **options: Any) -> Any:
    return function or _uncompiled


def _on_cpu(device: Any) -> Any:
    return "cpu" if type(device) is int or str(device).startswith("cuda") else device


def _redirect(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return on_cpu


def _place_tensors_on_cpu() -> None:
    # `with torch.device("meta")` knows factories by identity, from a set that it builds once.
    _device_constructors()
    override(torch, **{name: _redirect(getattr(torch, name)) for name in _FACTORIES})
    move, type_name = _redirect(torch.Tensor.to), torch.Tensor.type

    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args and not isinstance(args[0], torch.Tensor):
            args = (_on_cpu(args[0]), *args[1:])
        return move(self, *args, **kwargs)

    def type_(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Megatron's optimizers tell precisions apart by names such as "torch.cuda.FloatTensor".
        result = type_name(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    def stay(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self

    methods: dict[str, Any] = dict.fromkeys(["cuda", "pin_memory", "record_stream"], stay)
    for name in ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"):
        methods[name] = _redirect(getattr(torch.Tensor, name))
    override(torch.Tensor, to=to, type=type_, **methods)


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _Finished:
    """A stream or an event: on CPU, work is over by the time that it is queued."""

    synchronize = wait = wait_event = wait_stream = _constant(None)
    query = _constant(True)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def record_event(self, event: Any = None) -> "_Finished":
        return event or _Finished()

    def elapsed_time(self, end: "_Finished") -> float:
        return (end.time - self.time) * 1000


def _answer_device_calls() -> None:
    override(
        torch.cuda,
        Stream=_Finished,
        Event=_Finished,
        current_stream=_Finished,
        default_stream=_Finished,
        stream=_constant(contextlib.nullcontext()),
        current_device=_constant(0),
        device_count=_constant(1),
        set_device=_constant(None),
        synchronize=_constant(None),
        is_current_stream_capturing=_constant(False),
        get_device_properties=_constant(SimpleNamespace(name="CPU", major=0, minor=0)),
        get_device_capability=_constant((0, 0)),
        memory_stats=lambda device=None: collections.defaultdict(int),
        device_memory_used=_constant(0),
    )
    override(torch.cuda.nvtx, range_push=_constant(0), range_pop=_constant(0))

    # Dropout draws from the CPU's generator here, so that is the one to seed, fork and save.
    generator = torch.default_generator
    for module in (torch.cuda, torch.cuda.random):
        override(
            module,
            manual_seed=generator.manual_seed,
            get_rng_state=lambda *args, **kwargs: generator.get_state(),
            set_rng_state=lambda state, *args, **kwargs: generator.set_state(state),
        )
    wrap(
        "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
        lambda original, state, *args, **kwargs: generator.set_state(state),
    )
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )


def _skip_gpu_start_up() -> None:
    wrap(
        "megatron.training.initialize:initialize_megatron",
        lambda original, *args, **kwargs: original(*args, **kwargs | {"allow_no_cuda": True}),
    )
    skip("megatron.training.initialize:_warmup_jit_function")
    skip("megatron.training.inprocess_restart:maybe_force_nccl_backend_init")
    if megatron_version() in COMMAND_VERSIONS:  # earlier ones have no such step
        skip("megatron.training.training:warmup_training_kernels")


def _moved_to_cpu(original: Any, tensor: Any, as_numpy: bool = False, **unused: Any) -> Any:
    """Megatron converts the experts' token counts only as it moves them off a GPU."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


# Experts under tensor parallelism exchange parts of unequal lengths, which gloo refuses.


def _all_gather_unequal(
    original: Any, tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False
) -> Any:
    if async_op or len({part.shape for part in tensor_list}) == 1:
        return original(tensor_list, tensor, group, async_op)
    tensor_list[dist.get_rank(group)].copy_(tensor)
    for rank, part in enumerate(tensor_list):
        dist.broadcast(part, group=group, group_src=rank)
    return None


def _reduce_scatter_unequal(
    original: Any, output: Any, input_list: Any, *args: Any, **options: Any
) -> Any:
    if len({part.shape for part in input_list}) == 1:
        return original(output, input_list, *args, **options)
    whole, group = torch.cat(input_list), options.get("group")
    dist.all_reduce(whole, *args, **options)
    output.copy_(whole.split([len(part) for part in input_list])[dist.get_rank(group)])
    return None
