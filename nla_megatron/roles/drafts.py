"""A verbalizer's answers while it writes them."""

import functools
from collections.abc import Callable
from typing import Literal

from nla_megatron.generation.requests import Completion, Progress
from nla_megatron.generation.vocabulary import BROKEN
from nla_megatron.prompts.templates import Explanation

type Reader = Callable[[str, bool], Explanation]
"""Takes the tags off an answer, given whether the model ended it."""


class Draft:
    """Answer number `index` as it stands. Nothing is decoded until its `text` is asked for."""

    def __init__(
        self, index: int, progress: Progress, decode: Callable[[list[int]], str], read: Reader
    ) -> None:
        self.index = index
        self._progress, self._decode, self._read = progress, decode, read

    @property
    def text(self) -> str:
        return self._explanation.text

    @property
    def status(self) -> Literal["writing", "complete", "cut_off", "empty"]:
        return self._explanation.status if isinstance(self._progress, Completion) else "writing"

    def __repr__(self) -> str:
        return f"Draft(index={self.index}, text={self.text!r}, status={self.status!r})"

    @functools.cached_property
    def _explanation(self) -> Explanation:
        if isinstance(done := self._progress, Completion):
            return self._read(self._decode(done.answer_ids), done.finish_reason == "stop")
        return self._read(self._decode(done).rstrip(BROKEN), False)
