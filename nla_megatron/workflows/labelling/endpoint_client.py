"""One question to an OpenAI-compatible endpoint, asked until it has an answer or a cause."""

import asyncio
import contextlib
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

import openai
from pydantic import BaseModel, Field, ValidationError

from nla_megatron.console import say
from nla_megatron.errors import InputError
from nla_megatron.workflows.labelling.instruction import Ending, Reply

FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0

HARMLESS = "Say hello."
"""Tells a failure that one text causes from one that any would."""

_ENDINGS: dict[str | None, Ending] = {
    "length": "length",
    "max_tokens": "length",
    "content_filter": "refused",
    "refusal": "refused",
    "error": "failed",
    "abort": "failed",
}


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    url: str
    key: str | None = field(repr=False)
    key_variable: str
    concurrency: int
    max_retries: int


class GaveWay(Exception):
    """The run is ending, so a call that was waiting was not made."""


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None


class _Completion(BaseModel):
    """The package takes any body for a completion, even a gateway's error page."""

    choices: list[_Choice] = Field(min_length=1)
    model: str | None = None


type _Failure = openai.APIError | ValidationError


class EndpointClient:
    """Retries here, not in the package, since a rate limit must hold back every call at once."""

    def __init__(self, endpoint: Endpoint, fields: Mapping[str, Any]) -> None:
        self._endpoint, self._fields = endpoint, fields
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
        try:
            return await self._insist(prompt)
        except (openai.APIError, ValidationError) as error:
            failure = error
        is_refusal = _status(failure) in (400, 403, 413, 422, 451)
        if is_refusal or (self._is_passing(failure) and _status(failure) != 429):
            try:
                await self._insist(HARMLESS)
                return Reply(self._cause(failure), "refused" if is_refusal else "failed")
            except (openai.APIError, ValidationError) as error:
                failure = error
        raise InputError(f"{self._endpoint.url} {self._cause(failure)} {self._advice(failure)}")

    async def _insist(self, prompt: str) -> Reply:
        failures, answers, retry_at = 0, self._answers, 0.0
        while True:
            await self._wait_until(retry_at)
            try:
                return await self._call(prompt)
            except (openai.APIError, ValidationError) as error:
                if _status(error) == 429 and self._answers > answers:
                    failures, answers = 0, self._answers  # others get through, and so will this
                if failures == self._endpoint.max_retries or not self._is_passing(error):
                    raise
                backoff = min(FIRST_WAIT * 2 ** min(failures, 16), LONGEST_WAIT)
                failures, retry_at = failures + 1, time.monotonic() + backoff * random.uniform(1, 2)
                self._slow_down(error)

    async def _call(self, prompt: str) -> Reply:
        response = await self._client.chat.completions.with_raw_response.create(
            messages=[{"role": "user", "content": prompt}], **self._fields
        )
        completion = _Completion.model_validate_json(response.content)
        self._answers += 1
        message, reason = completion.choices[0].message, completion.choices[0].finish_reason
        ending = "refused" if message.refusal else _ENDINGS.get(reason, "stop")
        return Reply(message.refusal or message.content or "", ending, completion.model or "")

    async def _wait_until(self, moment: float) -> None:
        while not self.ending.is_set():
            if (seconds := max(moment, self._resume_at) - time.monotonic()) <= 0:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.ending.wait(), seconds)
        raise GaveWay

    def _slow_down(self, failure: _Failure) -> None:
        now, pause = time.monotonic(), _pause_asked_by(failure)
        self._resume_at = max(self._resume_at, now + pause)
        if now - self._spoke_at >= LONGEST_WAIT:
            self._spoke_at = now
            then = f"All calls wait for {pause:,.1f} s." if pause else "Trying again."
            say(f"the labeller {self._cause(failure)} {then}")

    def _is_passing(self, failure: _Failure) -> bool:
        if (status := _status(failure)) is None:
            # An address that has never answered, and cannot be reached or speaks no API, is wrong.
            is_unreachable = type(failure.__cause__).__name__.startswith("Connect")
            return self._answers > 0 or not (is_unreachable or isinstance(failure, ValidationError))
        is_broke = getattr(failure, "code", None) == "insufficient_quota"
        return (status in (408, 409, 429) or status >= 500) and not is_broke

    def _cause(self, failure: _Failure) -> str:
        if isinstance(failure, ValidationError):
            return "sent something that is not a chat completion."
        if (status := _status(failure)) is None:
            return f"did not answer: {self._without_key(repr(failure.__cause__ or failure))}."
        body = failure.body
        said = body.get("message", body) if isinstance(body, dict) else body
        return f"answered {status}: {self._without_key(str(said or ''))[:300]!r}."

    def _advice(self, failure: _Failure) -> str:
        status, variable = _status(failure), self._endpoint.key_variable
        if status in (401, 403):
            return f"Check the key in {variable}." if self._endpoint.key else f"Set {variable}."
        if status in (402, 429):
            return "Check the account's quota, or lower --concurrency."
        if status in (400, 422):
            return "Check --labeller, --temperature, --max-new-tokens and --extra-body."
        return "Check --labeller, and --api-base, which usually ends in /v1."

    def _without_key(self, text: str) -> str:
        """Services quote a wrong key back."""
        return text.replace(self._endpoint.key, "[key]") if self._endpoint.key else text


def _status(failure: _Failure) -> int | None:
    return failure.status_code if isinstance(failure, openai.APIStatusError) else None


def _pause_asked_by(failure: _Failure) -> float:
    """Return the seconds in `Retry-After`, which is a number or a date."""
    if not isinstance(failure, openai.APIStatusError):
        return 0.0
    header = failure.response.headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(header))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return FIRST_WAIT if failure.status_code == 429 else 0.0
