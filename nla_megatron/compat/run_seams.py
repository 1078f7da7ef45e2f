"""Seams in Megatron's training loop that only `train` uses, each for the length of one run."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

from nla_megatron.compat.patching import overriding
from nla_megatron.errors import InputError

type Patch = contextlib.AbstractContextManager[None]

_LOOP = "megatron.training.training"


def after_each_step(decide: Callable[[int, Callable[[], None]], bool]) -> Patch:
    """Call `decide(step, save)` where Megatron saves. The run ends there if it returns True."""

    def decide_exit(original: Any, *args: Any, **kwargs: Any) -> bool:
        if original(*args, **kwargs):
            return True
        model, optimizer, scheduler, step, flops, context, data = args
        save = partial(
            import_module(_LOOP).save_checkpoint_and_time,
            *(step, model, optimizer, scheduler, flops, context),
            train_data_iterator=data,
            **kwargs,
        )
        return decide(step, save)

    return _wrapping(_LOOP, "checkpoint_and_decide_exit", decide_exit)


def evaluating_on(batches: Callable[[bool], int]) -> Patch:
    """Make each evaluation take `batches(is_the_last)` batches."""

    def evaluate(original: Any, *args: Any, eval_iters: int, **kwargs: Any) -> Any:
        is_verbose = args[5]  # as only the last one is
        return original(*args, eval_iters=batches(is_verbose), **kwargs)

    return _wrapping(_LOOP, "evaluate", evaluate)


@contextlib.contextmanager
def resuming_from(schedule: dict[str, Any]) -> Iterator[None]:
    """Let a run whose learning rate was the saved `schedule`'s go on with another.

    Megatron finds a saved parameter group by its rates, and applies the new ones only afterwards.
    """

    def load(original: Any, model: Any, optimizer: Any, scheduler: Any, *a: Any, **k: Any) -> Any:
        for group in optimizer.param_groups if optimizer else ():
            if (group.get("max_lr"), group.get("min_lr")) == (scheduler.max_lr, scheduler.min_lr):
                group.update(max_lr=schedule["max_lr"], min_lr=schedule["min_lr"])
        return original(model, optimizer, scheduler, *a, **k)

    def check(original: Any, scheduler: Any, now: Any, saved: Any, name: str) -> Any:
        try:
            return original(scheduler, now, saved, name)
        except AssertionError:
            name = name.replace("iterations", "samples")  # which is what it counts
            raise InputError(
                f"the run's {name} was {saved}, and is now {now}. Repeat its flags, or add "
                "--override-opt-param-scheduler to go on with the new schedule."
            ) from None

    scheduler = import_module("megatron.core.optimizer_param_scheduler").OptimizerParamScheduler
    stock = scheduler._check_and_set
    with (
        _wrapping(_LOOP, "load_checkpoint", load),
        overriding(scheduler, _check_and_set=lambda *args: check(stock, *args)),
    ):
        yield


def loaders_outliving_signals() -> Patch:
    """Let only their rank end the data loader's workers: it needs them to finish its step."""
    return _wrapping("megatron.training.datasets.data_samplers", "_worker_init_fn", _start_worker)


def _start_worker(original: Any, *args: Any, **kwargs: Any) -> None:
    def end_when_told(parent: int) -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    original(*args, **kwargs)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    threading.Thread(target=end_when_told, args=[os.getppid()], daemon=True).start()


def _wrapping(module: str, name: str, wrapper: Callable[..., Any]) -> Patch:
    owner = import_module(module)
    return overriding(owner, **{name: partial(wrapper, getattr(owner, name))})
