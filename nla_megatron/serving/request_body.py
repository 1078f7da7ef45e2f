"""The shape of a request's body.

Each field's description is the message for a wrong value. None shows the value: it may be a vector.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from nla_megatron.data.textfiles import is_unicode
from nla_megatron.errors import InputError
from nla_megatron.serving.unsupported import refuse_unsupported

MAX_ANSWERS = 1024
"""To one request: its prompts times `n`."""

MAX_VECTORS = 1024
MAX_BIASES = 1024
MAX_STOP_CHARACTERS = 4096

type _Number = Annotated[float, Field(gt=-(2**31), lt=2**31)] | bool | None
type _Penalty = Annotated[float, Field(ge=-2, le=2)] | None
type _Biases = Annotated[
    dict[Annotated[str, Field(pattern="^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=MAX_BIASES),
]

_PENALTY = Field(None, description="{field} must be from -2 to 2.")
_FINITE = Field(None, description="{field} must be a finite number below 2**31.")
_MISPLACED = Field(
    None, description='"{field}" is not read. Send a top-level "nla": {{"vectors": [...]}}.'
)


class _Part(BaseModel):
    model_config = ConfigDict(strict=True)


class Nla(_Part, extra="forbid"):
    vectors: list[list[Any] | str] = Field(fail_fast=True)


class Body(_Part):
    """Megatron reads the sampling settings, and knows a few more than are checked here."""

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
    seed: int | None = Field(None, description="seed must be an integer.")
    stop: str | Annotated[list[str], Field(fail_fast=True)] | None = Field(
        None, description="stop must be a string or a list of strings."
    )
    frequency_penalty: _Penalty = _PENALTY
    presence_penalty: _Penalty = _PENALTY
    logit_bias: _Biases | None = Field(
        None,
        description=f"logit_bias must give up to {MAX_BIASES} token ids a bias from -100 to 100.",
    )
    stream: Any = None
    stream_options: dict[str, Any] | None = Field(
        None, description="stream_options must be an object."
    )
    offload_params: dict[str, Any] | None = Field(
        None, description="offload_params must be an object."
    )
    return_tokenized_data: bool | Literal[0, 1] | None = Field(
        None, description="return_tokenized_data must be true or false."
    )
    multi_modal_data: Any = None
    # Other servers' ways to send a vector, and likely slips. Unknown fields are ignored.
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
        refuse_unsupported(values)
        body._check()
        return body

    @property
    def choices(self) -> int:
        return int(self.n or 1)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def _check(self) -> None:
        if self.multi_modal_data:
            raise InputError("this server takes text and vectors only.")
        if self.nla and (count := len(self.nla.vectors)) > MAX_VECTORS:
            raise InputError(f"{count} vectors are too many: the limit is {MAX_VECTORS}.")
        # The engine looks for them at each step, while all requests wait.
        if sum(map(len, self.stops)) > MAX_STOP_CHARACTERS:
            raise InputError(f"stop must have at most {MAX_STOP_CHARACTERS} characters in all.")
        if not all(stop and is_unicode(stop) for stop in self.stops):
            raise InputError("stop strings must be valid Unicode, and none may be empty.")
        if any(key.startswith("_") for key in self.offload_params or ()):
            raise InputError("keys of offload_params that start with _ are reserved.")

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


class CompletionBody(Body):
    prompt: Any = None
    echo: Any = None
    best_of: _Number = _FINITE

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        return (
            prompt if isinstance(prompt, list) and isinstance(prompt[0], list | str) else [prompt]
        )

    def _check(self) -> None:
        super()._check()
        if not self.prompt:
            raise InputError("the prompt is missing or empty.")
        if self.nla and len(self.prompts) > 1:
            raise InputError("send one prompt with vectors.")
        if len(self.prompts) * self.choices > MAX_ANSWERS:
            raise InputError(f"the number of prompts times n must be at most {MAX_ANSWERS}.")
        if self.best_of not in (None, 1, self.choices):
            raise InputError("best_of is not supported. Leave it out, and choose among n answers.")


class TextPart(_Part):
    text: str


class Turn(_Part):
    role: str
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None


class ChatBody(Body):
    messages: list[Turn] = Field(
        min_length=1,
        fail_fast=True,
        description="messages must be a list of one or more objects with a role and content.",
    )
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = Field(
        None, description="tools must be a list of objects."
    )
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = Field(
        None, description='tool_choice must be "none", "auto", "required" or an object.'
    )

    def _check(self) -> None:
        super()._check()
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.")


class ExplainBody(ChatBody):
    """A chat's fields. The server supplies the messages, and asks them once for each vector."""

    @classmethod
    def asking(cls, prompt: str, values: Any) -> Any:
        """Return the `values` of a request, with `prompt` for their one message."""
        if not isinstance(values, dict):
            return values
        if values.keys() & {"messages", "prompt"}:
            raise InputError("this route asks the sidecar's prompt. Send your own as a chat.")
        return values | {"messages": [{"role": "user", "content": prompt}]}

    def _check(self) -> None:
        super()._check()
        if not (self.nla and self.nla.vectors):
            raise InputError('send the vectors to explain as "nla": {"vectors": [...]}.')
        if len(self.nla.vectors) * self.choices > MAX_ANSWERS:
            raise InputError(f"the number of vectors times n must be at most {MAX_ANSWERS}.")
