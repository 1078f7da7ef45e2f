"""Moving the end of a run that is under way. Megatron fixes it before the first step."""

from typing import Any

from nla_megatron.compat.patching import override


def end_schedule_at(scheduler: Any, length: int) -> None:
    """`length` is in the scheduler's own unit: samples under `pretrain()`, or else steps."""
    override(scheduler, lr_decay_steps=max(length, scheduler.lr_warmup_steps + 1))


def end_pretrain_at(step: int) -> None:
    from megatron.training.global_vars import get_args, get_run_config

    for settings in (get_args(), get_run_config().train):
        override(settings, train_iters=step)
