"""What a service's response means: an answer, a verdict on the text, or a failure that may pass."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from nla_megatron.labelling.instruction import Reply

# Finish reasons, in lower case. Gemini may put its own after `content_filter: `.
_LENGTH = {"length", "max_tokens", "model_length", "model_context_window_exceeded"}
_VERDICTS = {"content_filter", "refusal", "safety", "blocklist", "prohibited_content", "spii"}
_INTERRUPTIONS = {
    *("error", "abort", "aborted", "insufficient_system_resource", "pause_turn", "load", "unload"),
    *("other", "recitation", "malformed_function_call"),
}
_OUT_OF_MONEY = ("insufficient_quota", "enforced_spend_limit_reached")


@dataclass
class Failure(Exception):
    """A call that gave no answer."""

    cause: str
    status: int | None = None
    pause: float | None = None
    """The seconds that the service asks all calls to wait."""
    suggests_wrong_address: bool = False

    @property
    def may_pass(self) -> bool:
        if any(code in self.cause for code in _OUT_OF_MONEY):
            return False
        if self.status == 402:  # OpenRouter's, while calls in flight have reserved the credit
            return self.pause is not None
        return self.status is None or self.status in (408, 409, 429) or self.status >= 500

    @property
    def may_be_about_the_text(self) -> bool:
        return self.status in (400, 403, 413, 422, 451)


class _Part(BaseModel):
    type: str = "text"
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if part.type == "text")
        return self.content or ""


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None
    error: Any = None


class _Body(BaseModel):
    choices: list[_Choice] | None = None
    model: str | None = None
    error: Any = None


_BODY: TypeAdapter[_Body | tuple[_Body]] = TypeAdapter(_Body | tuple[_Body])
"""Gemini sends its errors in a list."""


def reply_in(status: int, headers: Mapping[str, str], content: bytes) -> Reply:
    """Return the answer or the verdict in a response, or raise a `Failure`."""
    try:
        parsed = _BODY.validate_json(content)
    except ValidationError:
        parsed = _Body()
    body = parsed[0] if isinstance(parsed, tuple) else parsed
    choice = body.choices[0] if body.choices else _Choice()
    if (error := body.error or choice.error) or status != 200:
        raise _failure(status, error or content.decode(errors="replace"), _pause(headers))
    if not body.choices:
        raise Failure("sent something that is not a chat completion.", suggests_wrong_address=True)

    message, model = choice.message or _Message(), body.model or ""
    reasons = {part.strip() for part in (choice.finish_reason or "").lower().split(":")}
    if reasons & _INTERRUPTIONS:
        raise Failure(f"stopped its answer early: {choice.finish_reason!r}.")
    if message.refusal or reasons & _VERDICTS:
        return Reply(message.refusal or message.text, "refused", model)
    return Reply(message.text, "length" if reasons & _LENGTH else "stop", model)


def _failure(status: int, error: Any, pause: float | None) -> Failure:
    fields = error if isinstance(error, dict) else {}
    cause = repr(str(fields.get("message", error)))
    cause += "".join(f" ({code})" for code in _OUT_OF_MONEY if code in str(error))
    if status != 200:
        return Failure(f"answered {status}: {cause}.", status, pause)
    # A gateway that has already sent its status puts the real one in the body.
    code = str(fields.get("code"))
    inner = int(code) if code.isdecimal() and 400 <= int(code) < 600 else None
    return Failure(f"answered {inner or 'with an error'}: {cause}.", inner, pause)


def _pause(headers: Mapping[str, str]) -> float | None:
    """Return the seconds in `Retry-After`, which is a number or a date."""
    header = headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(header))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return None
