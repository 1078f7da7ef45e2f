"""What an explanation is paid."""

import importlib
import inspect
import runpy
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nla_megatron.errors import InputError
from nla_megatron.rl.rl_settings import RlSettings
from nla_megatron.rl.rollout import Rollout
from nla_megatron.rl.watch import StepRefused
from nla_megatron.runtime.ranks import by_first_rank

MALFORMED = -2.0
"""As for an unrelated vector. Such rollouts are trained on: nothing else pushes back on length."""

LENGTH_MARGIN = 64
"""The length penalty starts so many tokens before the limit."""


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


def _function(name: str) -> Callable[[list[Rollout], list[float]], Any]:
    home, _, function = name.rpartition(":")
    if not home:
        raise InputError(f"--nla-reward is {name!r}. Give FILE.py:FUNCTION or MODULE:FUNCTION.")
    try:
        names = (
            runpy.run_path(home) if home.endswith(".py") else vars(importlib.import_module(home))
        )
    except Exception as error:
        raise InputError(f"--nla-reward: cannot load {home}: {error!r}") from None
    if not callable(found := names.get(function)):
        raise InputError(f"--nla-reward: {home} has no function {function!r}.")
    try:
        inspect.signature(found).bind([], [])
    except TypeError:
        raise InputError(f"--nla-reward: {function} must take (rollouts, rewards).") from None
    return found
