"""What a generator is asked, and what it answers. Imports no torch, so that the client need not."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from nla_megatron.errors import InputError

VECTORS_KEY, POSITIONS_KEY = "_nla_vectors", "_nla_positions"


@dataclass(frozen=True)
class Request:
    ids: list[int]
    vectors: np.ndarray | None = None
    """Raw float32 `[k, d]`: one for each site of the prompt."""
    positions: list[int] | None = None
    """The sites, in rising order, for a model that has no marker to find them by. Any past the
    prompt need an engine without CUDA graphs."""
    seed: int | None = None
    """In place of the one that it would get from its call's."""
    max_new_tokens: int | None = None
    """In place of its call's, for a decoder-only model."""


@dataclass(frozen=True)
class Job:
    """A request that was checked, with nothing left to its call."""

    ids: list[int]
    sites: list[int]
    vectors: np.ndarray | None
    limit: int
    """The most tokens of its answer."""
    seed: int | None

    def repeats(self, other: "Job") -> bool:
        """Whether the model reads the same prompt in both."""
        same_text = (self.ids, self.sites) == (other.ids, other.sites)
        return same_text and (not self.sites or np.array_equal(self.vectors, other.vectors))  # type: ignore[arg-type]

    @property
    def carried(self) -> dict[str, Any] | None:
        """Its `offload_params`, for Megatron's engine."""
        if self.vectors is None:
            return None
        return as_offload_params(self.vectors) | {POSITIONS_KEY: self.sites}


@dataclass(frozen=True, kw_only=True)
class Decoding:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    max_new_tokens: int = 256
    seed: int | None = None
    """Request `i` draws from `seed + i` alone, whatever else is in the batch."""
    log_probs: bool = False
    """They cost a pass over the logits at each step."""

    def __post_init__(self) -> None:
        check_sampling(self.temperature, self.top_k, self.top_p, self.max_new_tokens)

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.filters["top_k"] == 1

    @property
    def keywords(self) -> dict[str, Any]:
        """A role's arguments for it, but for the seed."""
        return {name: getattr(self, name) for name in ("temperature", "top_p", "max_new_tokens")}

    @property
    def filters(self) -> dict[str, Any]:
        """The sampler's arguments."""
        top_k = 1 if leaves_one_token(self.top_p) else self.top_k
        return {"temperature": float(self.temperature), "top_k": top_k, "top_p": float(self.top_p)}


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """Every token that was drawn, the one that ended the answer included."""
    log_probs: list[float] | None
    """The model's own for each id, before temperature, top-k and top-p."""
    finish_reason: Literal["stop", "length"]

    @property
    def answer_ids(self) -> list[int]:
        return self.ids[:-1] if self.finish_reason == "stop" else self.ids


type Progress = Completion | list[int]
"""An answer that is finished, or the ids that it has so far."""


def check_sampling(temperature: float, top_k: int, top_p: float, new_tokens: int | None) -> None:
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature must be 0 or more, not {temperature}.")
    if not 0 <= top_p <= 1:
        raise InputError(f"top_p must be from 0 to 1, not {top_p}.")
    if not 0 <= top_k < 2**31:
        raise InputError(f"top_k must be from 0 (off) to 2**31 - 1, not {top_k}.")
    if new_tokens is not None and not 0 <= new_tokens < 2**31:
        raise InputError(f"the number of new tokens must be from 0 to 2**31 - 1, not {new_tokens}.")


def check_samples(samples: int, decoding: Decoding) -> None:
    if not isinstance(samples, int) or samples < 1:
        raise InputError(f"the number of samples must be 1 or more, not {samples!r}.")
    if samples > 1 and decoding.is_greedy:
        raise InputError("greedy samples are all the same. Raise the temperature, or draw one.")


def leaves_one_token(top_p: float) -> bool:
    """Whether this is 0 in float32, which Megatron and the sampler would take for "off"."""
    return top_p < 2.0**-126


def seed_of(seed: int | None, index: int) -> int | None:
    """Give each request of a call a seed of its own, the same offline and over HTTP."""
    return None if seed is None else (int(seed) + index) % 2**63


def independent_seed(*names: int | str) -> int:
    """With `seed + i`, two runs under neighbouring seeds would share most of their draws."""
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest()) >> 1


def as_offload_params(vectors: np.ndarray) -> dict[str, bytes]:
    """Return what carries a request's vectors to the engine."""
    return {VECTORS_KEY: vectors.tobytes()}
