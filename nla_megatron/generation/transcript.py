"""An answer's text as its tokens arrive, up to the first stop string."""

from bisect import bisect_left
from collections.abc import Sequence

from nla_megatron.generation.vocabulary import BROKEN, Vocabulary

_MOST_PENDING = 64
"""Tokens to wait for a character's end. Each is decoded again with the next, so bound them."""


class Transcript:
    """The result does not depend on how the tokens were divided among calls to `add`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        continues: bool,
        stops: Sequence[str] = (),
        keep_stop: bool = False,
    ) -> None:
        self.text = ""
        self.ids: list[int] = []
        self.offsets: list[int] = []
        """Where in the text each token starts."""
        self.stopped = False
        self._vocabulary, self._continues = vocabulary, continues
        self._stops, self._keep_stop = stops, keep_stop
        self._pending: list[int] = []
        self._pending_text = ""
        self._settled = 0

    def add(self, ids: Sequence[int]) -> None:
        for token in ids:
            if self.stopped:
                return
            self.ids.append(token)
            self.offsets.append(len(self.text) + len(self._pending_text.rstrip(BROKEN)))
            if not self.hides(token):
                self._pending.append(token)
                self._pending_text = self._vocabulary.text(
                    self._pending, continues=self._continues, special=True
                )
                if not self._pending_text.endswith(BROKEN) or len(self._pending) > _MOST_PENDING:
                    self.flush()

    def read_whole(self, ids: Sequence[int]) -> None:
        """As `add` and `flush` on a new transcript, but faster where it can leave out `offsets`."""
        shown = ids if self._keep_stop else [t for t in ids if t not in self._vocabulary.ends]
        text = self._vocabulary.text(shown, continues=self._continues)
        # SentencePiece spoils a whole run of byte tokens for one that is broken.
        if self._stops or BROKEN in text:
            self.add(ids)
            self.flush()
        else:
            self.text, self.ids = text, list(ids)

    def flush(self) -> None:
        """Take the pending tokens as they are. Call it after an answer's last."""
        if not self._pending:
            return
        known, self._continues = len(self.text), True
        self.text += self._pending_text
        self._pending, self._pending_text = [], ""
        spans = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := self.text.find(stop, max(0, known - len(stop) + 1))) >= 0
        ]
        if spans:
            end, start = min(spans)
            self.text, self.stopped = self.text[: end if self._keep_stop else start], True
            kept = bisect_left(self.offsets, len(self.text))
            del self.ids[kept:], self.offsets[kept:]

    def settled(self) -> tuple[int, int]:
        """Return how many characters and tokens no later stop string can take back."""
        if self.stopped or self._keep_stop or not self._stops:
            return len(self.text), len(self.ids)
        while tail := self.text[self._settled :]:
            if any(stop.startswith(tail) for stop in self._stops):
                break
            self._settled += 1
        return self._settled, bisect_left(self.offsets, self._settled)

    def hides(self, token: int) -> bool:
        """End tokens are no part of the text, nor special ones that no stop string names."""
        vocabulary = self._vocabulary
        if not vocabulary.is_special(token):
            return token in vocabulary.ends and not self._keep_stop
        name = vocabulary.text([token], continues=False, special=True)
        return not any(name in stop for stop in self._stops)
