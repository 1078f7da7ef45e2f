"""Seams in `megatron.training`, each of which takes a callback."""

import contextlib
import inspect
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from nla_megatron.compat.patching import find, override, wrap
from nla_megatron.errors import InputError

_LOOP = "megatron.training.training"

Call = dict[str, Any]
"""A call's arguments by name."""


def on_parser(add_flags: Callable[[ArgumentParser], None]) -> None:
    def add_megatron_arguments(original: Any, parser: ArgumentParser) -> ArgumentParser:
        add_flags(parser)
        return original(parser)

    wrap("megatron.training.arguments:add_megatron_arguments", add_megatron_arguments)


def before_validation(adjust: Callable[[Namespace], None]) -> None:
    """Let `adjust` change the command line's flags before Megatron checks them.

    Megatron parses the command line several times, but validates only the copy that it uses.
    """
    parsed: list[Namespace] = []

    def parse_args(original: Any, *args: Any, **kwargs: Any) -> Namespace:
        parsed.append(original(*args, **kwargs))
        return parsed[-1]

    def validate_args(original: Any, args: Namespace, *rest: Any, **kwargs: Any) -> Namespace:
        if any(args is copy for copy in parsed):
            adjust(args)
        return original(args, *rest, **kwargs)

    wrap("megatron.training.arguments:parse_args", parse_args)
    wrap("megatron.training.arguments:validate_args", validate_args)


def before_pretrain(adjust: Callable[[Call], None]) -> None:
    """Let `adjust` change the arguments of `pretrain()`."""

    def pretrain(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        adjust(call.arguments)
        return original(*call.args, **call.kwargs)

    wrap("megatron.training.training:pretrain", pretrain)


def before_model_set_up(check: Callable[[], None]) -> None:
    def setup_model_and_optimizer(original: Any, *args: Any, **kwargs: Any) -> Any:
        check()
        return original(*args, **kwargs)

    wrap("megatron.training.training:setup_model_and_optimizer", setup_model_and_optimizer)


def around_evaluation_step(step: Callable[[Callable[..., Any], Call], Any]) -> None:
    """Run each forward-only pass of the pipeline schedule as `step(schedule, arguments)`."""
    choose_schedule = find(f"{_LOOP}:get_forward_backward_func")

    def get_forward_backward_func(*args: Any, **kwargs: Any) -> Any:
        schedule = choose_schedule(*args, **kwargs)

        def run(**call: Any) -> Any:
            evaluating = call.get("forward_only") and not call.get("collect_non_loss_data")
            return step(schedule, call) if evaluating else schedule(**call)

        return run

    # Only the training loop's own name is rebound: other callers keep the plain schedule.
    override(find(_LOOP), get_forward_backward_func=get_forward_backward_func)


def around_save(saving: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    def save_checkpoint(original: Any, *args: Any, **kwargs: Any) -> Any:
        with saving():
            return original(*args, **kwargs)

    wrap("megatron.training.checkpointing:save_checkpoint", save_checkpoint)


def filter_checkpoints(current: Callable[[], Callable[[str], bool] | None]) -> None:
    """Save and load only the tensors whose names pass the `current()` filter, if there is one.

    Megatron's two functions take such a filter, but `pretrain()` has no way to pass one.
    """

    def filtered(original: Any, *args: Any, **kwargs: Any) -> Any:
        if keep := current():
            if "adapter_key_filter" not in inspect.signature(original).parameters:
                raise InputError("this Megatron cannot save adapters. LoRA needs version 0.21.")
            kwargs["adapter_key_filter"] = keep
        return original(*args, **kwargs)

    wrap("megatron.training.checkpointing:save_checkpoint", filtered)
    wrap("megatron.training.checkpointing:load_checkpoint", filtered)


def edit_reports(edit: Callable[[str], str]) -> None:
    """Pass the lines that the training loop prints on its last rank through `edit`."""
    show = find(f"{_LOOP}:print_rank_last")
    override(find(_LOOP), print_rank_last=lambda line: show(edit(line)))
