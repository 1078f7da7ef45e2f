"""The reconstructor in RL: it scores the explanations, and then learns to read them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nla_megatron.compat.devices import to_device
from nla_megatron.errors import InputError
from nla_megatron.prompts.samples import Sample
from nla_megatron.rl.job import RlJob
from nla_megatron.rl.rollout import Rollout
from nla_megatron.rl.trainee import Trainee
from nla_megatron.roles.metrics import Scores, Tally
from nla_megatron.roles.reconstructor import reconstructions
from nla_megatron.runtime.replicas import copies
from nla_megatron.training.objectives import Outputs, Reconstruction


class RewardModel(Trainee):
    def __init__(self, job: RlJob) -> None:
        super().__init__(job.reconstructor, job.settings, None)
        self._reader = job.reader

    def read(self, explanation: str, rollout: Rollout) -> Sample | None:
        """Return None if the reconstructor cannot, as when the explanation is too long for it."""
        try:
            ids = self._reader.encode(explanation)
        except InputError:
            return None
        return Sample(ids, len(ids), [], rollout.sample.vectors)

    def read_well_formed(self, rollouts: Sequence[Rollout]) -> dict[int, Sample]:
        """Return their prompts, by each rollout's index."""
        read = {i: self.read(r.explanation, r) for i, r in enumerate(rollouts) if r.is_well_formed}
        return {index: sample for index, sample in read.items() if sample}

    def cosines(self, samples: dict[int, Sample]) -> dict[int, float]:
        cosines = self.score(list(samples.values())).cosine.tolist() if samples else []
        return dict(zip(samples, cosines, strict=True))

    def score(self, samples: Sequence[Sample], model: Any = None) -> Scores:
        """`model` may be another reconstructor that reads as this one does."""
        predictions = reconstructions(model or self.model, [sample.tokens for sample in samples])
        tally = Tally(self._reader.norm)
        tally.add(predictions, torch.from_numpy(np.concatenate([s.vectors for s in samples])))
        return tally.scores()

    def learn(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Take one step. The figures are from before it."""
        if not samples:
            return {"mse": math.nan, "fve": math.nan, "reconstructor_grad_norm": 0.0}
        # Any number may be well formed, so repeats of no weight make them split evenly.
        spares = [samples[0]] * (-len(samples) % copies().size())
        weight = 1 + len(spares) / len(samples)
        weights = to_device(torch.tensor([weight] * len(samples) + [0.0] * len(spares)))
        assert self.start.sidecar.fve_baseline
        plain = Reconstruction(self._reader.norm, self.start.sidecar.fve_baseline)

        def objective(outputs: Outputs) -> dict[str, Tensor]:
            return {name: x * weights[outputs.samples] for name, x in plain(outputs).items()}

        figures = self.learner.step([*samples, *spares], objective)
        figures["reconstructor_grad_norm"] = figures.pop("grad_norm")
        return figures
