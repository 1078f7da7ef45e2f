"""What the two halves share while they are trained: one copy of the weights, and its optimizer."""

from pathlib import Path
from typing import Any

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.models.lora_settings import is_trained
from nla_megatron.models.megatron_args import megatron_args
from nla_megatron.rl.job import Start
from nla_megatron.rl.settings import RlSettings
from nla_megatron.training.learner import Learner

_RECOMPUTE: dict[str, Any] = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


class Trainee:
    def __init__(self, start: Start, settings: RlSettings, injection: Sidecar | None) -> None:
        self.start, self.settings = start, settings
        flags = _RECOMPUTE if settings.recompute else {}
        self.model = start.load(settings.layout, injection, **flags)
        self.learner = Learner(self.model, start.optimization)

    def save(self, iteration: Path, step: int) -> None:
        args = megatron_args(self.start.source.architecture, self.settings.layout)
        args.rank = 0  # what is not sharded must be the same on every rank
        self.learner.save(
            iteration, self._changes, args=args, iteration=step, checkpoint_version=3.0
        )

    def load(self, iteration: Path) -> None:
        self.learner.load(iteration, self._changes)

    def _changes(self, tensor: str) -> bool:
        return not self.start.adapters or is_trained(tensor, self.start.source.architecture)
