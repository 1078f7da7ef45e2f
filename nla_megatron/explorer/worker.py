"""One thread runs all the models, and its queue gives each request a step in turn."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nla_megatron.errors import InputError

type Events = Generator[Any, None, None]
"""A request's work. No step is long, and an empty event gives way without saying anything."""

type Turns[Result] = Generator[None, None, Result]
"""Work that lets other requests in at each `yield`."""

_END = object()


class Worker(ThreadPoolExecutor):
    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._is_open = True

    def refuse_more(self) -> None:
        self._is_open = False

    async def events_of(self, events: Events) -> AsyncGenerator[Any, None]:
        """If the page hangs up, the work is closed, which frees its places in the batch."""
        try:
            while (event := await asyncio.wrap_future(self.submit(next, events, _END))) is not _END:
                if not self._is_open:
                    raise InputError("the server has stopped. Your work is kept.")
                if event:
                    yield event
        finally:
            self.submit(events.close)
