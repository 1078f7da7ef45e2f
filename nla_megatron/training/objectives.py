"""What training minimises: functions from a micro-batch's outputs to a loss at each position."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.injection.plan import rescale
from nla_megatron.models.head import head_at, log_probs_at
from nla_megatron.training.micro_batch import MicroBatch


@dataclass(frozen=True)
class Outputs:
    """What the last stage made of a micro-batch, at the n positions that carry loss.

    Those are the positions that predict a response token, or the last of a sample with no response.
    """

    model: Model
    batch: MicroBatch
    hidden: Tensor

    def log_probs(self) -> Tensor:
        """Return `[n]`: the log-probability of the token that comes next."""
        return log_probs_at(self.model, self.hidden, self.batch.loss_rows, self.batch.labels)

    def values(self) -> Tensor:
        """Return `[n, d]`: the value head's output, in float32."""
        return head_at(self.model, self.hidden, self.batch.loss_rows, gather=True)[:, 0].float()

    @property
    def vectors(self) -> Tensor:
        """`[n, d]`: the vector of each position's sample, where each has one."""
        return self.batch.plan.vectors[self.batch.loss_samples]

    @property
    def samples(self) -> Tensor:
        """`[n]`: the number of each position's sample, in the data or in a `Learner`'s batch."""
        return self.batch.sample_numbers[self.batch.loss_samples]

    @property
    def positions(self) -> Tensor:
        """`[n]`: each position in its own sample."""
        return self.batch.positions.T.flatten()[self.batch.loss_rows]


type Objective = Callable[[Outputs], dict[str, Tensor]]
"""Gives figures by name, each `[n]`. All are logged as means over a step. The first is the loss."""


def next_token(outputs: Outputs) -> dict[str, Tensor]:
    return {"lm loss": -outputs.log_probs()}


@dataclass(frozen=True)
class Reconstruction:
    norm: float | None
    """Both vectors are given it. None leaves them raw."""
    baseline: float
    """The error of always answering with the mean vector."""

    def __call__(self, outputs: Outputs) -> dict[str, Tensor]:
        return self.of(outputs.values(), outputs.vectors)

    def of(self, predicted: Tensor, target: Tensor) -> dict[str, Tensor]:
        errors = (rescale(predicted, self.norm) - rescale(target, self.norm)).square().mean(-1)
        return {"mse": errors, "fve": 1 - errors / self.baseline}
