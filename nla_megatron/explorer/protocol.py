"""What the page sends. It keeps its own view, so each request says all that it needs."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nla_megatron.errors import InputError

MAX_TOKENS = 4096
"""Of a text, and rows of a file: as many as an engine's context holds."""

MAX_CHARACTERS = 64 * MAX_TOKENS
"""Beyond this, a text is refused without the wait for its tokens."""

type Count = Annotated[int, Field(ge=0, lt=2**31)]
type Words = Annotated[str, Field(max_length=MAX_CHARACTERS)]
type Some[Item] = Annotated[list[Item], Field(min_length=1, max_length=MAX_TOKENS)]
type Status = Literal["complete", "cut_off", "empty", "unfinished"]
"""The limit on new tokens ends what is `cut_off`, and the reader what is `unfinished`."""


class Checked(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def of(cls, given: Any) -> Self:
        """Read JSON's bytes, or its values, or say what is wrong with them."""
        validate = cls.model_validate_json if isinstance(given, bytes) else cls.model_validate
        try:
            return validate(given)
        except ValidationError as refused:
            first = refused.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"]))
            raise InputError(f"{place}: {first['msg']}." if place else f"{first['msg']}.") from None

    @property
    def record(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Source(Checked):
    """Where a view's vectors are. A *place* is a position in `ids`, or else a row of the `file`."""

    subject: str
    """The model and block that the view was made with."""
    ids: Some[Count] | None = None
    file: str | None = None


class Sampling(Checked):
    temperature: Annotated[float, Field(ge=0, le=100)]
    max_new_tokens: Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class Turn(Checked):
    role: str
    content: str
    status: Status | None = None
    """Of a turn that the model wrote."""


class Read(Checked):
    text: str = ""
    chat: list[Turn] | None = None


class Continue(Read):
    sampling: Sampling


class Explain(Checked):
    source: Source
    places: Some[Count]
    sampling: Sampling
    question: Words | None = None
    """For an oracle: one answer about all the places, and not an explanation of each."""
    layers: Some[Count] | None = None
    """For a pair that reads several: the block of each place."""


class Claim(Checked):
    place: Count
    explanation: Words
    status: Status = "complete"
    layer: Count | None = None


class Score(Checked):
    source: Source
    claims: Some[Claim]


class Mark(Checked):
    source: Source | None
    """None if the models at hand did not make the explanation. Only its words are then checked."""
    place: Count
    explanation: Words
    text: Words | None
    """What the subject had read, up to and including the token."""
    samples: Annotated[list[Words], Field(max_length=MAX_TOKENS)] = []


class Steer(Checked):
    source: Source
    place: Count
    length: Count
    """How many of the ids are the prompt that the model goes on from."""
    original: Words
    edited: Words
    strength: Annotated[float, Field(ge=-1000, le=1000)]
    sampling: Sampling


class ListTranscripts(Checked):
    regex: Words = ""
    start: Count = 0
    """The first document's index in the scan."""


class OpenTranscript(Checked):
    doc_id: str
    doc_index: Count | None = None
    position: Count | None = None
    explanation: Words | None = None
    """Of the hit at `position`."""
