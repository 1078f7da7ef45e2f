"""One question to an OpenAI-compatible endpoint, asked until it has an answer or a cause."""

import asyncio
import contextlib
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import openai

from nla_megatron.console import say
from nla_megatron.errors import InputError
from nla_megatron.labelling.instruction import Reply
from nla_megatron.labelling.responses import Failure, reply_in

FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0

HARMLESS = "Say hello."
"""Tells a failure that one text causes from one that any would."""

LIMITS = [("max_completion_tokens", "max_tokens"), ("max_tokens",), ("max_completion_tokens",)]
"""Services read one name for the limit, and ignore or refuse the other. These are tried in turn."""


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    url: str
    key: str | None = field(repr=False)
    key_variable: str
    concurrency: int
    max_retries: int
    model_flag: str
    """How the user names the model, for messages."""


class GaveWay(Exception):
    """The run is ending, so a call that was waiting was not made."""


class EndpointClient:
    """Retries here, not in the package, since a rate limit must hold back every call at once."""

    def __init__(self, endpoint: Endpoint, fields: Mapping[str, Any], max_tokens: int) -> None:
        self._endpoint, self._fields = endpoint, fields
        self._limits = [dict.fromkeys(names, max_tokens) for names in LIMITS]
        self._client = openai.AsyncOpenAI(
            base_url=endpoint.url,
            api_key=endpoint.key or "none",
            max_retries=0,
            # A redirect would take the text to an address that the user did not name.
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        self.ending = asyncio.Event()
        self._answers, self._resume_at, self._spoke_at = 0, 0.0, -LONGEST_WAIT

    async def aclose(self) -> None:
        await self._client.close()

    async def ask(self, prompt: str) -> Reply:
        """Raises `InputError` for a failure that is not this prompt's alone."""
        outcome = await self._insist(prompt)
        if isinstance(outcome, Reply):
            return outcome
        is_outage = self._is_worth_retrying(outcome) and outcome.status != 429
        if not (is_outage or outcome.may_be_about_the_text):
            raise self._error(outcome)
        if isinstance(other := await self._insist(HARMLESS), Failure):
            raise self._error(other)
        if outcome.may_be_about_the_text:
            outcome = await self._insist(prompt)  # the service is well now, and may not have been
        if isinstance(outcome, Reply):
            return outcome
        return Reply(self._cause(outcome), "refused" if outcome.may_be_about_the_text else "failed")

    async def _insist(self, prompt: str) -> Reply | Failure:
        failures, answers, retry_at = 0, self._answers, 0.0
        while True:
            await self._wait_until(retry_at)
            try:
                return await self._call(prompt)
            except Failure as failure:
                if self._refuses_the_limit(failure):
                    del self._limits[0]
                    continue
                if failure.status == 429 and self._answers > answers:
                    failures, answers = 0, self._answers  # others get through, and so will this
                if failures == self._endpoint.max_retries or not self._is_worth_retrying(failure):
                    return failure
                backoff = min(FIRST_WAIT * 2 ** min(failures, 16), LONGEST_WAIT)
                failures, retry_at = failures + 1, time.monotonic() + backoff * random.uniform(1, 2)
                self._slow_down(failure)

    async def _call(self, prompt: str) -> Reply:
        create: Any = self._client.chat.completions.with_raw_response.create
        messages = [{"role": "user", "content": prompt}]
        try:
            response = await create(messages=messages, **self._limits[0], **self._fields)
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIError as error:
            is_unreachable = type(error.__cause__).__name__.startswith("Connect")
            cause = f"did not answer: {error.__cause__ or error!r}."
            raise Failure(cause, suggests_wrong_address=is_unreachable) from None
        reply = reply_in(response.status_code, response.headers, response.content)
        self._answers += 1
        return reply

    def _refuses_the_limit(self, failure: Failure) -> bool:
        """Only the first call, which goes alone, chooses among the `LIMITS`."""
        is_named = failure.status in (400, 422) and any(n in failure.cause for n in LIMITS[0])
        return is_named and not self._answers and len(self._limits) > 1

    def _is_worth_retrying(self, failure: Failure) -> bool:
        return failure.may_pass and (self._answers > 0 or not failure.suggests_wrong_address)

    async def _wait_until(self, moment: float) -> None:
        while not self.ending.is_set():
            if (seconds := max(moment, self._resume_at) - time.monotonic()) <= 0:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.ending.wait(), seconds)
        raise GaveWay

    def _slow_down(self, failure: Failure) -> None:
        now, pause = time.monotonic(), failure.pause
        pause = FIRST_WAIT * (failure.status == 429) if pause is None else pause
        self._resume_at = max(self._resume_at, now + pause)
        if now - self._spoke_at >= LONGEST_WAIT:
            self._spoke_at = now
            then = f"All calls wait for {pause:,.1f} s." if pause else "Trying again."
            say(f"the service {self._cause(failure)} {then}")

    def _error(self, failure: Failure) -> InputError:
        return InputError(f"{self._endpoint.url} {self._cause(failure)} {self._advice(failure)}")

    def _cause(self, failure: Failure) -> str:
        """Services quote a wrong key back."""
        key = self._endpoint.key
        return (failure.cause.replace(key, "[key]") if key else failure.cause)[:400]

    def _advice(self, failure: Failure) -> str:
        variable, flag = self._endpoint.key_variable, self._endpoint.model_flag
        if failure.status in (401, 403):
            return f"Check the key in {variable}." if self._endpoint.key else f"Set {variable}."
        if failure.status in (402, 429):
            return "Check the account's quota, or lower --concurrency."
        if failure.status in (400, 422):
            return f"Check {flag}, the sampling settings and --extra-body."
        if failure.may_pass and not failure.suggests_wrong_address:
            return "Repeat the command when the service is well again."
        return f"Check {flag}, and --api-base, which usually ends in /v1."
