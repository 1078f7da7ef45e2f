"""Going on from a checkpoint whose optimizer is missing, or had another learning rate."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from megatron.core.dist_checkpointing import check_is_distributed_checkpoint, load_common_state_dict
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_train_state

from nla_megatron.compat.run_seams import resuming_from
from nla_megatron.console import say


class Continuation(Callback):
    def __init__(self, args: Namespace, step: int) -> None:
        self._schedule, self._is_new = None, False
        folder = str(Path(args.load, f"iter_{step:07d}"))
        if args.no_load_optim or args.skip_train or not check_is_distributed_checkpoint(folder):
            return
        self._schedule = load_common_state_dict(folder).get("opt_param_scheduler")
        if self._schedule is None:
            say(f"{args.load} was saved without its optimizer, so the run goes on with a new one.")
            args.no_load_optim = self._is_new = True

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        with resuming_from(self._schedule) if self._schedule else contextlib.nullcontext():
            yield

    def on_train_start(self, context: CallbackContext) -> None:
        if self._is_new:  # the schedule was not saved either, and would start over
            context.scheduler.step(increment=get_train_state().consumed_train_samples)
