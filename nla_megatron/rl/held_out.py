"""Explaining held-out vectors, and scoring that beside its floors.

A pair that agrees on a private code gains under the trained reconstructor, and not under the frozen
one. A verbalizer that only quotes its text stays at or below the quote's score.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from nla_megatron.data.row_readers import TEXT
from nla_megatron.evaluation.wording import quote_of
from nla_megatron.prompts.samples import Sample
from nla_megatron.rl.job import RlJob
from nla_megatron.rl.policy import Policy
from nla_megatron.rl.reward_model import RewardModel
from nla_megatron.rl.rewards import count_details
from nla_megatron.rl.rollout import Rollout
from nla_megatron.roles.metrics import Scores
from nla_megatron.runtime.memory import release_memory


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    records: list[dict[str, Any]]
    """One for each vector, to read."""


def evaluate(job: RlJob, policy: Policy, scorer: RewardModel) -> Evaluation:
    rows, settings = job.held_out, job.settings
    # Each evaluation draws the same numbers, so what changes is the verbalizer.
    rollouts = policy.roll_out(rows.samples, rows.numbers, 1, settings.seed)
    greedy = policy.roll_out(rows.samples, rows.numbers, 1, settings.seed, 0.0)

    def read(texts: Iterable[str]) -> list[Sample]:
        """As in `explain`, a broken answer is scored for what it says. None is left out."""
        pairs = zip(scorer.read(list(texts), rollouts), rollouts, strict=True)
        samples = (sample or scorer.read([""], [rollout])[0] for sample, rollout in pairs)
        return [sample for sample in samples if sample]

    samples = read(rollout.explanation for rollout in rollouts)
    trained, frozen = scorer.score(samples, rollouts), scorer.score(samples, rollouts, frozen=True)
    release_memory()

    figures = {
        "rows": len(rollouts),
        "fve": trained.fve,
        "frozen_fve": frozen.fve,
        "standard_error": _standard_error(frozen),
        "shuffled fve": trained.shuffled_fve,
        "greedy fve": scorer.score(read(r.explanation for r in greedy), rollouts).fve,
        "malformed": sum(not rollout.is_well_formed for rollout in rollouts) / len(rollouts),
    }
    if all(rollout.context is not None for rollout in rollouts):
        tokenizer = job.reconstructor.source.tokenizer
        quotes = (quote_of(tokenizer, r.row[TEXT], r.explanation) for r in rollouts)
        figures["quote fve"] = scorer.score(read(map(job.reader.as_label, quotes)), rollouts).fve
        figures["unsupported"] = unsupported_share(rollouts)
        figures["greedy unsupported"] = unsupported_share(greedy)
    columns = (rows.numbers, rollouts, greedy, trained.mse.tolist(), frozen.mse.tolist())
    records = [
        {
            "row": rows.samples.activations.rows[number],
            "text": rollout.row.get(TEXT),
            "explanation": rollout.explanation,
            "greedy_explanation": likeliest.explanation,
            "well_formed": rollout.is_well_formed,
            "mse": mse,
            "frozen_mse": frozen_mse,
        }
        for number, rollout, likeliest, mse, frozen_mse in zip(*columns, strict=True)
    ]
    return Evaluation(figures, records)


def unsupported_share(rollouts: list[Rollout]) -> float:
    """Return the share of names, numbers and quotations that their texts lack."""
    counts = sum(map(count_details, rollouts), Counter())
    return counts["unsupported"] / (counts.total() or math.nan)


def _standard_error(scores: Scores) -> float:
    """Of the FVE, as a mean over rows."""
    errors = scores.mse.double()
    return float((1 - scores.fve) * errors.std() / errors.mean() / math.sqrt(len(errors)))
