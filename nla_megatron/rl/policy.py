"""The verbalizer in RL. The engine samples from the very weights that the optimizer changes."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from nla_megatron.compat.devices import device
from nla_megatron.generation.engine_options import has_recurrent_states
from nla_megatron.generation.engine_tokenizer import EngineTokenizer
from nla_megatron.generation.generator import Generator
from nla_megatron.generation.requests import Completion, Decoding, Request
from nla_megatron.models.forward import log_probs
from nla_megatron.prompts.samples import Sample, Samples
from nla_megatron.prompts.templates import Explanation
from nla_megatron.rl.grpo import PolicyGradient, Recording
from nla_megatron.rl.job import RlJob
from nla_megatron.rl.rollout import Rollout
from nla_megatron.rl.settings import MAX_REQUESTS
from nla_megatron.rl.step_checks import check_step
from nla_megatron.rl.trainee import Trainee
from nla_megatron.runtime.replicas import copies
from nla_megatron.training.passes import run_pass
from nla_megatron.training.prompt_sharing import say_if_unshared


class Policy(Trainee):
    def __init__(self, job: RlJob) -> None:
        start, settings = job.verbalizer, job.settings
        super().__init__(start, settings, start.sidecar)
        # Under new adapters, the supervised verbalizer is this one with those switched off.
        is_its_own = start.adapters and not start.continues
        self._reference = self.model if is_its_own else start.load(settings.layout, start.sidecar)
        self._job = job
        say_if_unshared(self.model)

    def start_engine(self) -> None:
        """Call this last: the cache takes its share of the memory that is free."""
        options, share = self.settings.engine, self.settings.rollouts // copies().size()
        # Recurrent states are so large that the engine must choose as many as fit.
        usual = (
            None if has_recurrent_states(self.model) else min(share, MAX_REQUESTS[device().type])
        )
        requests = options.max_requests or usual
        options = replace(options, max_length=self._job.longest, max_requests=requests, trains=True)
        self._generator = Generator(self.model, EngineTokenizer(self.start.source), options)

    def roll_out(
        self,
        data: Samples,
        rows: Sequence[int],
        each: int,
        seed: int,
        temperature: float = 1.0,
        cuts: Sequence[int] | None = None,
    ) -> list[Rollout]:
        """Return `each` explanations of each row's vector, which stop at that row's cut."""
        prompts = [(data.activations.fields(row), data[row]) for row in rows]
        prompts = [prompt for prompt in prompts for _ in range(each)]
        requests = [
            Request(prompt.tokens, prompt.vectors, max_new_tokens=cuts[i // each] if cuts else None)
            for i, (_, prompt) in enumerate(prompts)
        ]
        limit = self.settings.max_new_tokens
        decoding = Decoding(
            temperature=temperature, max_new_tokens=limit, seed=seed, log_probs=True
        )
        answers = self._generator.generate(requests, decoding)
        return [
            self._rollout(*prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)
        ]

    def reference_log_probs(self, rollouts: Sequence[Rollout]) -> Tensor:
        """They come from the same micro-batches and kernels as the policy's, so KL starts at 0."""
        samples, recording = [rollout.sample for rollout in rollouts], Recording(rollouts)
        size = self.start.optimization.micro_batch_size
        is_its_own = self._reference is self.model
        with self.model.adapters.off() if is_its_own else contextlib.nullcontext():
            run_pass(self._reference, samples, recording, size, backward=False)
        return recording.log_probs

    def learn(
        self,
        rollouts: Sequence[Rollout],
        advantages: Tensor,
        reference: Tensor,
        *,
        is_first_step: bool,
    ) -> dict[str, float]:
        """Take one step, unless `check_step` finds that it would teach the wrong thing."""
        objective = PolicyGradient(rollouts, advantages, reference, self.settings.kl_coef)
        check = partial(
            check_step,
            rollouts=rollouts,
            log_probs=partial(log_probs, self.model),
            settings=self.settings,
            is_first_step=is_first_step,
        )
        return self.learner.step([rollout.sample for rollout in rollouts], objective, check)

    def _rollout(self, row: dict[str, Any], prompt: Sample, answer: Completion) -> Rollout:
        assert answer.log_probs is not None
        text = self.start.source.tokenizer.decode(answer.answer_ids, skip_special_tokens=True)
        ended = answer.finish_reason == "stop"
        explanation = Explanation.of(text, ended=ended).text
        was_cut = self.settings.shortest_cut is not None and "<explanation>" in text
        is_well_formed = ("</explanation>" in text if ended else was_cut) and bool(explanation)
        # The prompt keeps its sites, so a marker in the answer is only a token.
        sample = replace(prompt, tokens=prompt.tokens + list(answer.ids))
        return Rollout(row, sample, answer.log_probs, text, explanation, is_well_formed)
