"""Holds an engine's requests to their `Rules`, and ends those whose logits are not finite.

It runs between forward passes, so outside any CUDA graph, and decides alike on every rank.
"""

import functools
import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

from torch import Tensor

from nla_megatron.compat.engine import HookedEngine
from nla_megatron.compat.types import Controller, EngineRequest
from nla_megatron.generation.contract import NOT_FINITE
from nla_megatron.generation.rules import Rules
from nla_megatron.generation.transcript import Transcript
from nla_megatron.generation.vocabulary import Vocabulary


@dataclass
class _Progress:
    rules: Rules
    transcript: Transcript
    counts: Counter[int] = field(default_factory=Counter)
    length: int = 0

    def add(self, tokens: list[int]) -> None:
        self.length += len(tokens)
        self.counts.update(tokens)
        if self.rules.stops:
            self.transcript.add(tokens)


class Supervisor:
    def __init__(
        self, engine: HookedEngine, controller: Controller, abandoned: Container[int]
    ) -> None:
        self._engine, self._tokenizer, self._abandoned = engine, controller.tokenizer, abandoned
        self.ruled: dict[int, _Progress] = {}
        self._drawn_logits: Tensor | None = None

    def shifts(self) -> dict[int, dict[int, float]]:
        """Return what to add to logits in the coming draw, by row and then by token."""
        if not self.ruled:
            return {}
        context = self._engine.context
        active = context.request_ids[context.paused_request_count : context.total_request_count]
        return {
            row: progress.rules.shifts(progress.counts)
            for row, request_id in enumerate(active.tolist())
            if (progress := self._progress(request_id)) and progress.rules.shifts_logits
        }

    def note(self, drawn_logits: Tensor) -> None:
        """Take each row's logit for its token. They reach the host ahead of the tokens."""
        self._drawn_logits = drawn_logits.to("cpu", non_blocking=True)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer)

    def admit(self, request: EngineRequest) -> None:
        if rules := Rules.of(request.sampling_params):
            self.ruled[request.request_id] = _Progress(rules, rules.transcript(self._vocabulary))

    def endings(self, request_ids: list[int]) -> dict[int, str]:
        endings = {}
        logits = [] if self._drawn_logits is None else self._drawn_logits.tolist()
        self._drawn_logits = None
        if not math.isfinite(sum(logits)):
            pairs = zip(request_ids, logits, strict=True)
            endings = {request: NOT_FINITE for request, logit in pairs if not math.isfinite(logit)}
            # A mask does not hide NaN, so it has reached the prompt's earlier tokens too.
            self._engine.disown_cached_prefixes()
        if self.ruled:
            for request_id in self.ruled.keys() - self._engine.requests.keys():
                del self.ruled[request_id]
            for request_id in request_ids:
                if (progress := self._progress(request_id)) and progress.transcript.stopped:
                    endings[request_id] = "stop"
        return endings | {number: "stop" for number in request_ids if number in self._abandoned}

    def _progress(self, request_id: int) -> _Progress | None:
        if progress := self.ruled.get(request_id):
            progress.add(self._engine.generated_tokens(request_id, progress.length))
        return progress
