"""The shape of a request's body. Megatron's routes would fail on much of what this refuses.

Each field's description is the message for a wrong value. None shows the value: it may be a vector.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from nla_megatron.errors import InputError

MAX_ANSWERS = 1024
"""To one request: its prompts, or a chat's `n`."""

MAX_VECTORS = 1024

type _Number = Annotated[float, Field(gt=-(2**31), lt=2**31)] | bool | None

_FINITE = Field(None, description="{field} must be a finite number below 2**31.")
_MISPLACED = Field(
    None, description='"{field}" is not read. Send a top-level "nla": {{"vectors": [...]}}.'
)


class _Part(BaseModel):
    model_config = ConfigDict(strict=True)


class Nla(_Part, extra="forbid"):
    vectors: list[list[Any] | str] = Field(fail_fast=True)


class Body(_Part):
    """Fields that are not listed here are left to Megatron."""

    nla: Nla | None = Field(
        None, description='"nla" must be {{"vectors": [...]}}, with no other key.'
    )
    temperature: _Number = _FINITE
    top_k: _Number = _FINITE
    logprobs: _Number = _FINITE
    top_logprobs: _Number = _FINITE
    max_tokens: _Number = _FINITE
    max_completion_tokens: _Number = _FINITE
    streaming_interval: _Number = _FINITE
    top_p: Annotated[float, Field(ge=0, le=1)] | bool | None = Field(
        None, description="top_p must be from 0 to 1."
    )
    n: Annotated[float, Field(ge=1, le=MAX_ANSWERS)] | Literal[True] | None = Field(
        None, description=f"n must be from 1 to {MAX_ANSWERS}."
    )
    return_tokenized_data: bool | Literal[0, 1] | None = Field(
        None, description="return_tokenized_data must be true or false."
    )
    multi_modal_data: Any = None
    # Other servers' ways to send a vector, and likely slips. Megatron ignores unknown fields.
    vectors: None = _MISPLACED
    input_embeds: None = _MISPLACED
    inputs_embeds: None = _MISPLACED
    prompt_embeds: None = _MISPLACED
    extra_body: None = _MISPLACED

    @classmethod
    def read(cls, values: Any) -> Self:
        if not isinstance(values, dict):
            raise InputError("the body must be a JSON object.")
        try:
            body = cls.model_validate(values)
        except ValidationError as refused:
            raise InputError(cls._cause(refused.errors(include_input=False))) from None
        if body.multi_modal_data:
            raise InputError("this server takes text and vectors only.")
        if body.nla and (count := len(body.nla.vectors)) > MAX_VECTORS:
            raise InputError(f"{count} vectors are too many: the limit is {MAX_VECTORS}.")
        return body

    @classmethod
    def _cause(cls, errors: list[ErrorDetails]) -> str:
        match errors[0]["loc"]:
            case ("nla", "vectors") if errors[0]["type"] != "missing":
                return "nla.vectors must be a list of vectors."
            case ("nla", "vectors", int(), *_):
                return (
                    "each of nla.vectors must be a list of numbers or a base64 string. Send one "
                    "vector as [[...]]."
                )
            case ("messages", int(), "content", *_):
                return "this server takes text and vectors only: content must be text."
        field = str(errors[0]["loc"][0])
        return str(cls.model_fields[field].description).format(field=field)


class TextPart(_Part):
    text: str


class Turn(_Part):
    role: str
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None


class ChatBody(Body):
    messages: list[Turn] = Field(
        fail_fast=True, description="messages must be a list of objects with a role and content."
    )
