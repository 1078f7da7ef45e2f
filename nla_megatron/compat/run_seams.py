"""Seams in Megatron's training loop that only `train` uses, each for the length of one run."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from nla_megatron.compat.patching import Patch, find, override, wrapping
from nla_megatron.errors import InputError

_LOOP = "megatron.training.training"
_SCHEDULER = "megatron.core.optimizer_param_scheduler:OptimizerParamScheduler"


def after_each_step(decide: Callable[[int, Callable[[], None]], bool]) -> Patch:
    """Call `decide(step, save)` where Megatron saves. The run ends there if it returns True."""

    def decide_exit(original: Any, *args: Any, **kwargs: Any) -> bool:
        if original(*args, **kwargs):
            return True
        model, optimizer, scheduler, step, flops, context, data = args
        save = partial(
            find(f"{_LOOP}:save_checkpoint_and_time"),
            *(step, model, optimizer, scheduler, flops, context),
            train_data_iterator=data,
            **kwargs,
        )
        return decide(step, save)

    return wrapping(f"{_LOOP}:checkpoint_and_decide_exit", decide_exit)


def before_each_save(prepare: Callable[[int], None]) -> Patch:
    """Call `prepare(step)` before Megatron writes any file of a checkpoint."""

    def save(original: Any, step: int, *args: Any, **kwargs: Any) -> Any:
        prepare(step)
        return original(step, *args, **kwargs)

    return wrapping(f"{_LOOP}:save_checkpoint_and_time", save)


def evaluating_on(batches: Callable[[bool], int]) -> Patch:
    """Make each evaluation take `batches(is_the_last)` batches."""

    def evaluate(original: Any, *args: Any, eval_iters: int, **kwargs: Any) -> Any:
        is_verbose = args[5]  # as only the last one is
        return original(*args, eval_iters=batches(is_verbose), **kwargs)

    return wrapping(f"{_LOOP}:evaluate", evaluate)


@contextlib.contextmanager
def resuming_from(saved: dict[str, Any] | None, length: int | None) -> Iterator[None]:
    """Let a run go on from its `saved` schedule with other rates, or with no saved schedule.

    `length` is that of the new schedule in samples, where the flags cannot say it.
    """
    from megatron.training.global_vars import get_args, get_train_state

    rates = {name: saved[name] for name in ("max_lr", "min_lr")} if saved else {}

    def load(original: Any, model: Any, optimizer: Any, scheduler: Any, *a: Any, **k: Any) -> Any:
        if length:
            override(scheduler, lr_decay_steps=length, wd_incr_steps=length)
            if fraction := get_args().lr_warmup_fraction:
                override(scheduler, lr_warmup_steps=fraction * length)
        # Megatron finds a saved parameter group by its rates, and applies the new ones afterwards.
        for group in optimizer.param_groups if optimizer else ():
            if (group.get("max_lr"), group.get("min_lr")) == (scheduler.max_lr, scheduler.min_lr):
                group.update(rates)
        loaded = original(model, optimizer, scheduler, *a, **k)
        if not saved:  # it would start over
            scheduler.step(increment=get_train_state().consumed_train_samples)
        return loaded

    def check(original: Any, scheduler: Any, now: Any, saved: Any, name: str) -> Any:
        try:
            return original(scheduler, now, saved, name)
        except AssertionError:
            name = name.replace("iterations", "samples")  # which is what it counts
            raise InputError(
                f"the run's {name} was {saved}, and is now {now}. Repeat its flags, or add "
                "--override-opt-param-scheduler to go on with the new schedule."
            ) from None

    with (
        wrapping(f"{_LOOP}:load_checkpoint", load),
        wrapping(f"{_SCHEDULER}._check_and_set", check),
    ):
        yield


def loaders_outliving_signals() -> Patch:
    """Let only their rank end the data loader's workers: it needs them to finish its step."""
    return wrapping("megatron.training.datasets.data_samplers:_worker_init_fn", _start_worker)


def _start_worker(original: Any, *args: Any, **kwargs: Any) -> None:
    def end_when_told(parent: int) -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    original(*args, **kwargs)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    threading.Thread(target=end_when_told, args=[os.getppid()], daemon=True).start()
