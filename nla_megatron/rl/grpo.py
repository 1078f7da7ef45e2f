"""The arithmetic of group relative policy optimisation, with one update for each batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nla_megatron.compat.devices import device, to_device
from nla_megatron.rl.rollout import Rollout
from nla_megatron.training.objectives import Outputs


def advantages(rewards: Tensor, group_size: int) -> Tensor:
    """Return how much better each rollout did than the others of its vector, in their spread."""
    groups = rewards.double().view(-1, group_size)
    spread = groups.std(1, keepdim=True) + 1e-6
    return ((groups - groups.mean(1, keepdim=True)) / spread).flatten().float()


class Recording:
    """An objective that only keeps what it sees: `log_probs[rollout, position]`.

    A rank fills in the rollouts that it runs, which are those that it will then train on.
    """

    def __init__(self, rollouts: Sequence[Rollout]) -> None:
        longest = max(len(rollout.sample.tokens) for rollout in rollouts)
        self.log_probs = torch.zeros(len(rollouts), longest, device=device())

    def __call__(self, outputs: Outputs) -> dict[str, Tensor]:
        self.log_probs[outputs.samples, outputs.positions] = values = outputs.log_probs()
        return {"loss": -values}


class PolicyGradient:
    """An objective: the mean over rollouts, of the mean over each one's tokens."""

    def __init__(
        self, rollouts: Sequence[Rollout], advantages: Tensor, reference: Tensor, kl_coef: float
    ) -> None:
        """`reference` is a `Recording` of the supervised verbalizer."""
        lengths = torch.tensor([rollout.length for rollout in rollouts], dtype=torch.float32)
        # A step is a mean over all tokens, in which these make each rollout count once.
        self._weights = to_device(lengths.mean() / lengths)
        self._advantages, self._reference, self._kl_coef = to_device(advantages), reference, kl_coef
        sampled = np.zeros(reference.shape, np.float32)
        for row, rollout in zip(sampled, rollouts, strict=True):
            row[rollout.sample.prompt_length - 1 :][: rollout.length] = rollout.log_probs
        self._sampled = to_device(torch.from_numpy(sampled))

    def __call__(self, outputs: Outputs) -> dict[str, Tensor]:
        log_probs, rollout = outputs.log_probs(), outputs.samples
        where, weight = (rollout, outputs.positions), self._weights[rollout]
        # On the policy's own samples, this estimate's gradient is that of the true KL.
        kl = (log_probs - self._reference[where]).square() / 2
        return {
            "loss": weight * (self._kl_coef * kl - self._advantages[rollout] * log_probs),
            "kl": weight * kl,
            "logprob_gap": (log_probs - self._sampled[where]).abs(),
            "entropy": -log_probs,
        }
