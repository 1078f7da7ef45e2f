"""Repairs that `pretrain()` needs when Megatron comes from its wheel, or runs without TE."""

import functools
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from nla_megatron.compat.patching import skip, wrap

_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"


@functools.cache
def repair_pretrain() -> None:
    from megatron.core import datasets

    # The wheel ships the dataset helpers compiled, and no Makefile to compile them again.
    has_makefile = Path(datasets.__path__[0], "Makefile").exists()
    if not has_makefile and find_spec("megatron.core.datasets.helpers_cpp"):
        skip_dataset_helpers()
    repair_optimizer()


@functools.cache
def repair_optimizer() -> None:
    from megatron.core.optimizer import distrib_optimizer

    if not distrib_optimizer.HAVE_APEX_OR_TE:
        wrap(f"{_OPTIMIZER}.state_dict", _state_dict_before_the_first_step)
        wrap(f"{_OPTIMIZER}.load_state_dict", _load_with_separate_step_counts)


@functools.cache
def skip_dataset_helpers() -> None:
    """Do not compile the C++ that only Megatron's own datasets use."""
    skip("megatron.core.datasets.utils:compile_helpers")


@functools.cache
def compile_only_what_runs() -> None:
    """Megatron compiles its fused activations and sums at the start, used or not."""
    skip("megatron.training.initialize:_warmup_jit_function")


@functools.cache
def read_flag_help_once() -> None:
    """For each parser, Megatron parses the source of its config classes to find their help."""
    known: dict[type, dict[str, str]] = {}

    def docstrings(original: Any, factory: Any, config: type) -> dict[str, str]:
        if config not in known:
            known[config] = original(factory, config)
        return known[config]

    wrap("megatron.training.argument_utils:ArgumentGroupFactory._get_field_docstrings", docstrings)


def _state_dict_before_the_first_step(original: Any, self: Any) -> Any:
    """Resuming asks for the state's outline, and Megatron asserts that a step was counted."""
    state = self.optimizer.state
    if state:
        return original(self)
    first = next(param for group in self.optimizer.param_groups for param in group["params"])
    state[first] = {"step": torch.zeros(())}
    try:
        return original(self)
    finally:
        state.clear()


def _load_with_separate_step_counts(original: Any, self: Any, state_dict: Any) -> None:
    """Megatron gives all parameters one counter, which torch's Adam then bumps once for each."""
    original(self, state_dict)
    for state in self.optimizer.state.values():
        state["step"] = state["step"].clone()
