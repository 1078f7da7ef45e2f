"""What a request may ask of an engine beyond Megatron's sampling settings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nla_megatron.compat.types import SamplingParams
from nla_megatron.generation.transcript import Transcript
from nla_megatron.generation.vocabulary import Vocabulary

_ATTRIBUTE = "nla_rules"


@dataclass(frozen=True, kw_only=True)
class Rules:
    """A request that carries these also gets its top log-probabilities by id, not by text."""

    continues: bool
    """Whether the answer goes on from the prompt's text, as a chat's does not."""
    stops: Sequence[str]
    keep_stop: bool
    logit_bias: Sequence[tuple[int, float]]
    frequency_penalty: float
    presence_penalty: float

    @classmethod
    def of(cls, params: SamplingParams) -> Self | None:
        fields = getattr(params, _ATTRIBUTE, None)
        return cls(**fields) if fields else None

    def attach_to(self, params: SamplingParams) -> None:
        """Travel with these `SamplingParams`, if the engine has anything to do."""
        if self.stops or self.shifts_logits or params.top_n_logprobs:
            params.add_attributes({_ATTRIBUTE: vars(self)})

    @property
    def shifts_logits(self) -> bool:
        return bool(self.logit_bias or self.frequency_penalty or self.presence_penalty)

    def shifts(self, counts: Counter[int]) -> dict[int, float]:
        """Return what to add to tokens' logits, given how often the answer so far has each."""
        shifts = dict(self.logit_bias)
        if self.frequency_penalty or self.presence_penalty:
            for token, count in counts.items():
                penalty = count * self.frequency_penalty + self.presence_penalty
                shifts[token] = shifts.get(token, 0) - penalty
        return shifts

    def transcript(self, vocabulary: Vocabulary) -> Transcript:
        return Transcript(
            vocabulary, continues=self.continues, stops=self.stops, keep_stop=self.keep_stop
        )
