"""The reward of each explanation."""

import importlib
import inspect
import os
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nla_megatron.errors import InputError
from nla_megatron.evaluation.wording import Verdict, details_of
from nla_megatron.rl.rollout import Rollout
from nla_megatron.rl.settings import LENGTH_MARGIN, RlSettings
from nla_megatron.rl.step_checks import StepRefused
from nla_megatron.runtime.ranks import by_first_rank

MALFORMED = -2.0
"""As for an unrelated vector. Such rollouts are trained on: nothing else pushes back on length."""


class Rewards:
    def __init__(self, settings: RlSettings) -> None:
        self._settings = settings
        self._own = _function(settings.reward) if settings.reward else None

    def __call__(self, rollouts: Sequence[Rollout], cosines: dict[int, float]) -> Tensor:
        """`cosines` has the reconstructor's score of each well-formed rollout, by its index."""
        # The negative mean squared error, with both vectors at norm √d.
        rewards = torch.full([len(rollouts)], MALFORMED, dtype=torch.float64)
        rewards[list(cosines)] = -2 * (1 - rewards.new_tensor(list(cosines.values())))
        free = max(self._settings.max_new_tokens - LENGTH_MARGIN, 0)
        excess = rewards.new_tensor([max(rollout.length - free, 0) for rollout in rollouts])
        rewards -= self._settings.length_penalty * excess
        if penalty := self._settings.unsupported_penalty:
            counts = [count_details(rollout)["unsupported"] for rollout in rollouts]
            rewards -= penalty * rewards.new_tensor(counts)
        if self._own:
            # On one rank: it may draw numbers or ask a judge, and all ranks need one answer.
            extra = by_first_rank(lambda: self._extra(rollouts, rewards.tolist()))
            if isinstance(extra, str):
                raise StepRefused(f"the reward {self._settings.reward} {extra}")
            rewards += extra
        return rewards

    def _extra(self, rollouts: Sequence[Rollout], rewards: list[float]) -> Tensor | str:
        """Return the user's rewards, or what is wrong with them."""
        assert self._own
        try:
            values = self._own(list(rollouts), rewards)
            extra = torch.tensor([float(value) for value in values], dtype=torch.float64)
        except Exception as error:  # it is the user's program
            traceback.print_exc()
            return f"failed with {error!r}. It must return a number for each rollout."
        if len(extra) != len(rollouts):
            return f"returned {len(extra)} numbers for {len(rollouts)} rollouts."
        for index in (~extra.isfinite()).nonzero().flatten().tolist():
            return f"is {extra[index].item()} for the answer {rollouts[index].text!r:.200}."
        return extra


def count_details(rollout: Rollout) -> Counter[Verdict]:
    """Count an explanation's names, numbers and quotations, by whether its text has them."""
    details = details_of(rollout.explanation, rollout.context or "")
    return Counter(detail.verdict for detail in details)


def _function(name: str) -> Callable[[list[Rollout], list[float]], Any]:
    home, _, function = name.rpartition(":")
    if not home:
        raise InputError(f"--nla-reward is {name!r}. Give FILE.py:FUNCTION or MODULE:FUNCTION.")
    try:
        module = _import_file(home) if home.endswith(".py") else importlib.import_module(home)
    except Exception as error:
        raise InputError(f"--nla-reward: cannot load {home}: {error!r}") from None
    if not callable(found := getattr(module, function, None)):
        raise InputError(f"--nla-reward: {home} has no function {function!r}.")
    try:
        inspect.signature(found).bind([], [])
    except TypeError:
        raise InputError(f"--nla-reward: {function} must take (rollouts, rewards).") from None
    # A pool ends its workers with SIGTERM, which this process only takes note of.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    return found


def _import_file(file: str) -> ModuleType:
    """Import it so that it finds the files beside it, and a pool's workers find its functions."""
    path = Path(file).expanduser().resolve()
    sys.path.insert(0, str(path.parent))
    name = f"{path.stem}_reward" if path.stem in sys.modules else path.stem
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
