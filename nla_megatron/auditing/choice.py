"""Which tokens of a transcript are explained."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from nla_megatron.auditing.transcript import TEMPLATE, Transcript
from nla_megatron.data.messages import checked_role
from nla_megatron.errors import InputError
from nla_megatron.generation.requests import independent_seed

RULES = "all, last, before-answer, random:N, every:K or entropy:N"


@dataclass(frozen=True)
class Choice:
    """A rule, applied to the tokens of some roles. No roles means every token."""

    rule: str
    number: int
    roles: tuple[str, ...]

    @classmethod
    def of(cls, at: str, roles: str | Sequence[str] | None = None) -> Self:
        found = re.fullmatch(r"(all|last|before-answer)|(random|every|entropy):([1-9]\d*)", str(at))
        if not found:
            raise InputError(f"the tokens to explain are {RULES}, with N and K from 1. Not {at!r}.")
        listed = ",".join([roles] if isinstance(roles, str) else roles or ()).split(",")
        names = {name if name == TEMPLATE else checked_role(name) for name in listed if roles}
        if found[1] == "before-answer" and names == {"assistant"}:
            raise InputError("the token before an answer is not the assistant's. Drop the roles.")
        return cls(found[1] or found[2], int(found[3] or 0), tuple(sorted(names)))

    def __str__(self) -> str:
        at = f"{self.rule}:{self.number}" if self.number else self.rule
        return at + (f" of {','.join(self.roles)}" if self.roles else "")

    @property
    def needs_logits(self) -> bool:
        return self.rule == "entropy"

    @property
    def awaits_answer(self) -> bool:
        return self.rule == "before-answer"

    def positions(self, transcript: Transcript, seed: int, index: int) -> list[int]:
        """Return them in rising order. For `entropy`, these are the ones to choose among."""
        if transcript.document.chat is None and (self.roles or self.awaits_answer):
            raise InputError("it is plain text, and only a chat has roles and answers.")
        wanted = list(range(len(transcript)))
        if self.roles:
            wanted = [at for at, role in enumerate(transcript.roles) if role in self.roles]
        match self.rule:
            case "last":
                return wanted[-1:]
            case "before-answer":
                counts = np.searchsorted(wanted, [0, *transcript.prompt_lengths()])
                return [wanted[stop - 1] for start, stop in pairwise(counts) if stop > start]
            case "random":
                draws = random.Random(independent_seed("positions", seed, index))
                return sorted(draws.sample(wanted, min(self.number, len(wanted))))
            case "every":
                return wanted[self.number - 1 :: self.number]
        return wanted

    def count(self, positions: Sequence[int]) -> int:
        """Return how many of what `positions` gave will be explained."""
        return min(len(positions), self.number) if self.needs_logits else len(positions)
