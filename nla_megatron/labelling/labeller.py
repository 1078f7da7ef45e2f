"""What the two kinds of labeller have in common."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from nla_megatron.generation.requests import Decoding
from nla_megatron.labelling.instruction import Reply

type Prompts = Callable[[], Iterator[str]]
"""Starts a pass over the prompts, which are too many to hold."""

type Keep = Callable[[list[tuple[str, Reply]]], None]
"""Takes prompts with their replies, as soon as there are any. It may raise, to end the work."""


class Labeller(Protocol):
    name: str
    decoding: Decoding
    options: dict[str, Any]
    """What else shapes its answers. The sidecar records these."""
    identity: str
    """Tells its model from others."""

    def answer(self, prompts: Prompts, keep: Keep) -> None: ...

    def serving(self, work: Callable[[], None]) -> None:
        """Run `work`, which may call `answer`, on rank 0. All ranks call this."""
