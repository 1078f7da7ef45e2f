"""One choice of a reply, built up from what the engine sends."""

import math
from dataclasses import dataclass
from typing import Any

from nla_megatron.generation.transcript import Transcript
from nla_megatron.serving.prompt_reader import Prompt

_LEAST_LOG_PROB = -9999.0
"""OpenAI's stand-in for -inf, which JSON lacks."""


@dataclass(frozen=True)
class Scored:
    token: int
    offset: int
    log_prob: float | None
    top: dict[int, float]
    continues: bool
    """False for the first token."""


class Answer:
    def __init__(self, index: int, prompt: Prompt, transcript: Transcript) -> None:
        self.index, self.prompt, self.transcript = index, prompt, transcript
        self.record: dict[str, Any] = {}
        """The engine's final reply, or its first partial one until then."""
        self.is_finished = False
        self._received = 0
        self._log_probs: list[float] = []
        self._tops: list[dict[str, float]] = []
        self._sent = (0, 0)

    def add(self, partial: dict[str, Any]) -> None:
        self.record = self.record or partial
        self._received += len(partial["new_tokens"])
        self._log_probs += partial.get("new_log_probs") or ()
        self._tops += partial.get("new_top_n_logprobs") or ()
        self.transcript.add(partial["new_tokens"])

    def finish(self, record: dict[str, Any], *, with_offsets: bool) -> None:
        self.record, self.is_finished = record, True
        self._log_probs = record.get("generated_log_probs") or []
        self._tops = record.get("generated_top_n_logprobs") or []
        if with_offsets:
            self.transcript.add(record["generated_tokens"][self._received :])
            self.transcript.flush()
        else:
            self.transcript.read_whole(record["generated_tokens"])

    @property
    def finish_reason(self) -> str:
        return "stop" if self.transcript.stopped else self.record["finish_reason"]

    @property
    def log_probs(self) -> list[float]:
        return [_finite(value) for value in self._log_probs[: len(self.transcript.ids)]]

    def take(self) -> tuple[str, list[Scored]]:
        """Return the text that has become final since the last call, and any scored tokens."""
        text, ids, offsets = self.transcript.text, self.transcript.ids, self.transcript.offsets
        start, first = self._sent
        end, last = (len(text), len(ids)) if self.is_finished else self.transcript.settled()
        self._sent = end, last
        places = range(first, min(last, len(self._log_probs)))
        return text[start:end], [
            scored(ids[at], offsets[at], self._log_probs, self._tops, at) for at in places
        ]


def scored(
    token: int, offset: int, log_probs: list[float], tops: list[dict[str, float]], at: int
) -> Scored:
    """Return a token with entry `at` of the engine's lists, where they have one."""
    log_prob = _finite(log_probs[at]) if 0 <= at < len(log_probs) else None
    top = tops[at] if 0 <= at < len(tops) else {}
    return Scored(token, offset, log_prob, {int(key): _finite(top[key]) for key in top}, at > 0)


def _finite(log_prob: float) -> float:
    return log_prob if math.isfinite(log_prob) else _LEAST_LOG_PROB
