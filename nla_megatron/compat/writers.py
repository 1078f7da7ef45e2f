"""Megatron's TensorBoard and W&B writers, which only `pretrain()` knows how to open."""

from argparse import Namespace
from types import SimpleNamespace
from typing import Any

from nla_megatron.compat.patching import overriding


def open_writers(args: Namespace, **logger: Any) -> tuple[Any, Any]:
    """Return both, or None for one that `logger` does not ask for. Only the last rank has any.

    `args` has the `rank` and the folder to `save` in, and is recorded as the run's settings.
    """
    from megatron.training import global_vars
    from megatron.training.config import LoggerConfig

    config = SimpleNamespace(logger=LoggerConfig(**logger), checkpoint=args)
    with overriding(
        global_vars,
        get_run_config=lambda: config,
        _GLOBAL_TENSORBOARD_WRITER=None,
        _GLOBAL_WANDB_WRITER=None,
    ):
        global_vars._set_tensorboard_writer(args)
        global_vars._set_wandb_writer(args)
        return global_vars.get_tensorboard_writer(), global_vars.get_wandb_writer()
