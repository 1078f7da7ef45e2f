"""The reconstructor in RL: it scores the explanations, and then learns to read them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nla_megatron.compat.devices import to_device
from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError, not_finite
from nla_megatron.prompts.samples import Sample
from nla_megatron.rl.job import RlJob
from nla_megatron.rl.rollout import Rollout
from nla_megatron.rl.trainee import Trainee
from nla_megatron.roles.metrics import Scores, scores_by_layer
from nla_megatron.roles.reconstructor import reconstructions
from nla_megatron.runtime.replicas import copies
from nla_megatron.training.objectives import Outputs, Reconstruction
from nla_megatron.weights.loading import load_model


class RewardModel(Trainee):
    def __init__(self, job: RlJob) -> None:
        super().__init__(job.reconstructor, job.settings, None)
        self._reader = job.reader
        self._figures: dict[str, float] | None = None
        # A view takes little room. A whole copy is loaded for each evaluation, when no
        # activations need the room.
        self._frozen = self._load_frozen() if self.start.source.shared else None

    def read(self, texts: Sequence[str], rollouts: Sequence[Rollout]) -> list[Sample | None]:
        """None stands for a text that the reconstructor cannot read, as one that is too long."""
        prompts = self._reader.encode_all(texts, [rollout.layer for rollout in rollouts])
        return [
            Sample(ids, len(ids), [], rollout.sample.vectors) if isinstance(ids, list) else None
            for ids, rollout in zip(prompts, rollouts, strict=True)
        ]

    def read_well_formed(self, rollouts: Sequence[Rollout]) -> dict[int, Sample]:
        """Return their prompts, by each rollout's index."""
        read = self.read([rollout.explanation for rollout in rollouts], rollouts)
        return {i: sample for i, sample in enumerate(read) if sample and rollouts[i].is_well_formed}

    def score(
        self, samples: Sequence[Sample], rollouts: Sequence[Rollout], *, frozen: bool = False
    ) -> Scores:
        """There is a sample for each rollout. A `frozen` reconstructor is as the run started."""
        model = (self._frozen or self._load_frozen()) if frozen else self.model
        predictions = reconstructions(model, [sample.tokens for sample in samples])
        targets = torch.from_numpy(np.concatenate([sample.vectors for sample in samples]))
        are_several = self._reader.sidecar.layers
        layers = [rollout.layer if are_several else None for rollout in rollouts]
        return scores_by_layer(predictions, targets, layers, self._reader.norm)

    def study(self, readings: dict[int, Sample]) -> dict[int, float]:
        """Return each reading's cosine. The same pass finds the gradients that `learn` applies."""
        self._figures = None
        if not (samples := list(readings.values())):
            return {}
        # Any number may be well formed, so repeats of no weight make them split evenly.
        spares = [samples[0]] * (-len(samples) % copies().size())
        weight = 1 + len(spares) / len(samples)
        weights = to_device(torch.tensor([weight] * len(samples) + [0.0] * len(spares)))
        cosines = torch.zeros_like(weights, dtype=torch.float64)
        assert self.start.sidecar.fve_baseline
        loss = Reconstruction(self._reader.norm, self.start.sidecar.fve_baseline)

        def objective(outputs: Outputs) -> dict[str, Tensor]:
            values, vectors, rows = outputs.values(), outputs.vectors, outputs.samples
            found = F.cosine_similarity(values.detach().double(), vectors.double())
            cosines.index_add_(0, rows, found * outputs.batch.loss_mask)
            return {name: x * weights[rows] for name, x in loss.of(values, vectors).items()}

        self._figures = self.learner.backward([*samples, *spares], objective)
        for group in (self.model.pg_collection.dp, self.model.pg_collection.pp):
            dist.all_reduce(cosines, group=group)  # each is on one copy's last stage
        if not cosines.isfinite().all():
            raise InputError(not_finite(self.model.config.params_dtype))
        return dict(zip(readings, cosines[: len(samples)].tolist(), strict=True))

    def learn(self) -> dict[str, float]:
        """Take the step that `study` prepared. The figures are from before it."""
        if self._figures is None:
            return {"mse": math.nan, "fve": math.nan, "reconstructor_grad_norm": 0.0}
        return self._figures | {"reconstructor_grad_norm": self.learner.update()}

    def _load_frozen(self) -> Model:
        return load_model(self.start.source, self.settings.layout)
