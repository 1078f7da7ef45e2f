"""A labeller behind an OpenAI-compatible endpoint, with many calls in flight."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing
from itertools import islice
from typing import Any

from nla_megatron.console import is_first_rank, say
from nla_megatron.errors import Stopped
from nla_megatron.generation.requests import Decoding
from nla_megatron.labelling.endpoint_client import Endpoint, EndpointClient, GaveWay
from nla_megatron.labelling.labeller import Keep, Prompts
from nla_megatron.runtime.alarm import SIGNALS


class EndpointLabeller:
    def __init__(
        self, model: str, endpoint: Endpoint, decoding: Decoding, extra_body: Mapping[str, Any]
    ) -> None:
        # Not the address, since a server that has moved to another port gives the same answers.
        self.name = self.identity = model
        self.decoding, self._endpoint = decoding, endpoint
        self.options = {"extra_body": extra_body} if extra_body else {}

    def serving(self, work: Callable[[], None]) -> None:
        if is_first_rank():
            work()

    def answer(self, prompts: Prompts, keep: Keep) -> None:
        asyncio.run(self._answer(prompts(), keep))

    async def _answer(self, prompts: Iterator[str], keep: Keep) -> None:
        """Whatever ends the work, the calls in flight are paid for, so their answers are kept."""
        fields = {"model": self.name, "temperature": self.decoding.temperature, **self.options}
        client = EndpointClient(self._endpoint, fields, self.decoding.max_new_tokens)
        loop = asyncio.get_running_loop()
        causes: list[BaseException] = []

        def end(cause: BaseException) -> None:
            causes.append(cause)
            client.ending.set()

        def interrupt(number: int) -> None:
            say("stopping once the calls in flight are answered. Interrupt again to lose them.")
            for each in SIGNALS:
                loop.remove_signal_handler(each)
            end(Stopped(number))

        async def work(queue: Iterator[str]) -> None:
            try:
                for prompt in queue:
                    keep([(prompt, await client.ask(prompt))])
            except GaveWay:
                pass
            except Exception as error:
                end(error)

        for number in SIGNALS:
            loop.add_signal_handler(number, interrupt, number)
        async with aclosing(client):
            await work(islice(prompts, 1))  # alone, so that a wrong key or model costs one call
            await asyncio.gather(*(work(prompts) for _ in range(self._endpoint.concurrency)))
        if causes:
            raise causes[0]
