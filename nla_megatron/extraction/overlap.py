"""Threads that do a job's host work while its main thread keeps the GPU fed."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Self

_END: Any = object()


@contextlib.contextmanager
def one_thread() -> Iterator[ThreadPoolExecutor]:
    """What has not begun by the end of the block is dropped."""
    thread = ThreadPoolExecutor(1)
    try:
        yield thread
    finally:
        thread.shutdown(cancel_futures=True)


@contextlib.contextmanager
def ahead[Item](items: Iterable[Item], count: int) -> Iterator[Iterator[Item]]:
    """Give the same items. From now on, a thread keeps the next `count` of them ready."""
    source = iter(items)

    def take() -> Iterator[Item]:
        while (item := coming.popleft().result()) is not _END:
            coming.append(thread.submit(next, source, _END))
            yield item

    with one_thread() as thread:
        coming = deque[Future[Any]](thread.submit(next, source, _END) for _ in range(count))
        yield take()


class Consumer[Item]:
    """Runs `consume(items)` on a thread, and hands it the items as they are `put`."""

    def __init__(self, consume: Callable[[Iterator[Item]], object]) -> None:
        self._queue, self._abandoned = SimpleQueue[Item](), False
        self._thread = ThreadPoolExecutor(1)
        self._run = self._thread.submit(consume, self._items())

    def put(self, item: Item) -> None:
        """Never waits. If `consume` has failed, this raises its error."""
        if self._run.done():
            self._run.result()
        self._queue.put(item)

    def finish(self) -> None:
        self._queue.put(_END)
        self._run.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._abandoned = True
        self._queue.put(_END)
        self._thread.shutdown()

    def _items(self) -> Iterator[Item]:
        while (item := self._queue.get()) is not _END and not self._abandoned:
            yield item
        if self._abandoned:
            raise CancelledError  # or `consume` would take what it has had for the whole
