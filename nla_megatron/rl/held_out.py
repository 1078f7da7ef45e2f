"""Explaining held-out vectors, and scoring that by the reconstructor as it is and as it was.

A pair that agrees on a private code gains under the first alone.
"""

import math
from dataclasses import dataclass
from typing import Any

from nla_megatron.rl.critic import Critic
from nla_megatron.rl.policy import Policy
from nla_megatron.rl.rl_job import RlJob
from nla_megatron.roles.metrics import Scores
from nla_megatron.runtime.memory import release_memory
from nla_megatron.weights.loading import load_model


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    records: list[dict[str, Any]]
    """One for each vector, to read."""


def evaluate(job: RlJob, policy: Policy, critic: Critic) -> Evaluation:
    rows, settings = job.held_out, job.settings
    # Each evaluation draws the same numbers, so what changes is the verbalizer.
    rollouts = policy.roll_out(rows.samples, rows.numbers, 1, settings.seed)
    # As in `explain`, a broken answer is scored for what it says. None is left out.
    samples = [critic.read(r.explanation, r) or critic.read("", r) for r in rollouts]
    readable = [sample for sample in samples if sample]
    trained = critic.score(readable)
    # Loaded for the occasion: between steps, no activations need the room.
    frozen = critic.score(readable, load_model(job.reconstructor.source, settings.layout))
    release_memory()

    figures = {
        "rows": len(rollouts),
        "fve": trained.fve,
        "frozen_fve": frozen.fve,
        "standard_error": _standard_error(frozen),
        "shuffled fve": trained.shuffled_fve,
        "malformed": sum(not rollout.is_well_formed for rollout in rollouts) / len(rollouts),
    }
    scores = zip(trained.mse.tolist(), frozen.mse.tolist(), strict=True)
    records = [
        {
            "row": rows.samples.activations.rows[number],
            "text": rollout.row.get("detokenized_text_truncated"),
            "explanation": rollout.explanation,
            "well_formed": rollout.is_well_formed,
            "mse": mse,
            "frozen_mse": frozen_mse,
        }
        for number, rollout, (mse, frozen_mse) in zip(rows.numbers, rollouts, scores, strict=True)
    ]
    return Evaluation(figures, records)


def _standard_error(scores: Scores) -> float:
    """Of the FVE, as a mean over rows."""
    errors = scores.mse.double()
    return float((1 - scores.fve) * errors.std() / errors.mean() / math.sqrt(len(errors)))
