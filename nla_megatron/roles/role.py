"""What the three roles share: each owns one loaded thing, until it is closed or dropped."""

import weakref
from types import TracebackType
from typing import Self

from nla_megatron.errors import InputError
from nla_megatron.runtime.memory import release_memory
from nla_megatron.runtime.ranks import leave_at_exit


class Role[Loaded]:
    def __init__(self, loaded: Loaded) -> None:
        self._held = [loaded]
        # A model refers to itself, so left to Python it would outlive its role by a long time.
        self._release = weakref.finalize(self, _free, self._held)

    def close(self) -> None:
        """Free the weights and caches, as the end of a `with` does. Safe to call again."""
        self._release()
        leave_at_exit()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._release()

    @property
    def _loaded(self) -> Loaded:
        if not self._held:
            raise InputError(f"this {type(self).__name__} is closed. Make a new one.")
        return self._held[0]


def _free(held: list) -> None:
    held.clear()
    release_memory()
