"""Holds an engine's requests to their `Rules`, and ends those whose logits are not finite.

It runs between forward passes, so outside any CUDA graph, and decides alike on every rank.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nla_megatron.compat import request_seams as seams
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
    def __init__(self, engine: Any, controller: Any) -> None:
        self._engine, self._tokenizer = engine, controller.tokenizer
        self._ruled: dict[int, _Progress] = {}
        self._drawn_logits: Tensor | None = None
        seams.on_admission(engine, self._admit)
        seams.end_requests_early(engine, self._endings)
        seams.name_top_tokens_by_id(engine, self._ruled)
        seams.drop_aborted_requests(engine)

    def shifts(self) -> dict[int, dict[int, float]]:
        """Return what to add to logits in the coming draw, by row and then by token."""
        if not self._ruled:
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

    def _admit(self, request: Any) -> None:
        if rules := Rules.of(request.sampling_params):
            self._ruled[request.request_id] = _Progress(rules, rules.transcript(self._vocabulary))

    def _endings(self, request_ids: list[int]) -> dict[int, str]:
        endings = {}
        logits = [] if self._drawn_logits is None else self._drawn_logits.tolist()
        self._drawn_logits = None
        if not math.isfinite(sum(logits)):
            pairs = zip(request_ids, logits, strict=True)
            endings = {request: NOT_FINITE for request, logit in pairs if not math.isfinite(logit)}
            # A mask does not hide NaN, so it has reached the prompt's earlier tokens too.
            seams.disown_cached_prefixes(self._engine)
        if self._ruled:
            for request_id in self._ruled.keys() - self._engine.requests.keys():
                del self._ruled[request_id]
            for request_id in request_ids:
                if (progress := self._progress(request_id)) and progress.transcript.stopped:
                    endings[request_id] = "stop"
        return endings

    def _progress(self, request_id: int) -> _Progress | None:
        if progress := self._ruled.get(request_id):
            progress.add(seams.generated_tokens(self._engine, request_id, progress.length))
        return progress
