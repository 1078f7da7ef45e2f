"""The failures that would let a run go on, with a falling loss, and teach it nothing true."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nla_megatron.errors import InjectionError
from nla_megatron.prompts.samples import Sample
from nla_megatron.rl.rollout import Rollout
from nla_megatron.rl.settings import GAP_LIMITS, RlSettings


class StepRefused(InjectionError):
    """All ranks raise it at the same point, with both halves as the last step left them."""


def check_step(
    figures: dict[str, float],
    *,
    rollouts: Sequence[Rollout],
    log_probs: Callable[[Sequence[Sample]], list[Tensor]],
    settings: RlSettings,
    is_first_step: bool,
) -> None:
    """`log_probs` is the policy's plain forward pass: a third opinion, to tell who is wrong."""
    limit = settings.max_logprob_gap or GAP_LIMITS[settings.layout.params_dtype]
    if (gap := figures["logprob_gap"]) > limit:
        raise StepRefused(
            f"the sampler's and the trainer's log-probabilities differ by {gap:.3g} on average, "
            f"and the limit is {limit:g}: {_cause(gap, rollouts, log_probs)}"
        )
    if is_first_step and figures["kl"] > limit**2 * 10:
        raise StepRefused(
            f"before any update, the KL to the supervised verbalizer is {figures['kl']:.3g} and "
            "not 0: the reference did not get the vectors, or has other weights."
        )


def why_nothing_was_learnt(figures: dict[str, float], settings: RlSettings) -> str | None:
    """Return a sentence if this step gave the verbalizer nothing to learn from."""
    if figures["malformed"] == 1 and (figures["tied"] == 1 or not settings.reward):
        return (
            "no answer closed its <explanation> tag and ended. If that was so from the start, "
            "raise --nla-max-new-tokens. If not, lower --lr."
        )
    if figures["tied"] == 1:
        return "all explanations of a vector got the same reward. Raise --nla-kl-coef."
    if not math.isfinite(figures["grad_norm"]):
        return "the verbalizer's gradient was not finite. Lower --lr."
    return None


def _cause(
    gap: float, rollouts: Sequence[Rollout], log_probs: Callable[[Sequence[Sample]], list[Tensor]]
) -> str:
    sampled = torch.tensor([value for rollout in rollouts for value in rollout.log_probs])

    def is_the_samplers(samples: list[Sample]) -> bool:
        return bool((torch.cat(log_probs(samples)) - sampled).abs().mean() < gap / 3)

    if is_the_samplers([rollout.sample for rollout in rollouts]):
        return "the trainer lost or misplaced the vectors. Run `verify` with these layout flags."
    if is_the_samplers([replace(rollout.sample, sites=[]) for rollout in rollouts]):
        return "the sampler lost the injection. Its answers are those to a prompt with no vector."
    return (
        "the sampler has old weights or misplaces the vectors, or this model rounds badly. If "
        "--nla-fp32 closes the gap it is rounding: raise --nla-max-logprob-gap."
    )
