"""A view as it is saved: `explain`'s records, with the reader's results and what made each."""

from typing import Any, Literal

from pydantic import Field

from nla_megatron.explorer.protocol import Checked, Count, Read, Some, Source, Status

VIEW_VERSION = 1
"""Of the first record's `view`. The records themselves have `explain`'s format version."""


class Model(Checked, extra="allow"):
    """A model's name, and the settings that shape all that it makes."""

    id: str | None = None
    """Equal only for the same weights with the same settings, wherever they are stored."""
    model: str | None = None


class Made(Checked):
    """What made a result. Each model is given by its id."""

    subject: str | None = None
    verbalizer: str | None = None
    reconstructor: str | None = None
    context: str | None = None
    """A checksum of the token ids that the subject had read."""
    temperature: float | None = None
    max_new_tokens: int | None = None
    seed: int | None = None
    by_scan: bool | None = None


class Answer(Checked):
    explanation: str | None = None
    status: Status | None = None
    made: Made | None = None
    cosine: float | None = None
    mse: float | None = None
    scored_by: str | None = None
    """The reconstructor's id."""


class AtLayer(Answer):
    """Of the same token at another block. Its `made` has the ids of the models as they ran."""

    layer: Count


class Question(Answer):
    first_row: Count
    question: str


class Steering(Checked):
    toward: str
    strength: float
    after: Literal["token", "prompt"]
    prompt_end: str | None = None
    original: str
    steered: str
    original_status: Status | None = None
    steered_status: Status | None = None
    made: Made | None = None
    old: str | None = None
    """Why the pair is not that of the text, the edit and the models that were saved with it."""


class Row(Answer):
    """One record as `explain` writes it, with what the page may add."""

    row: Count
    doc_id: str | int | None = None
    n_raw_tokens: Count | None = None
    token: str | None = None
    detokenized_text_truncated: str | None = None
    name: str | None = None
    """Of a direction, which has a `sign`, and may be `added_to` a row of other data."""
    sign: int | None = None
    added_to: int | None = None
    outlier: bool | None = None
    shuffled_cosine: float | None = None
    temperature: float | None = None
    samples: list[Answer] | None = None
    edit: Answer | None = None
    earlier_edits: list[Answer] | None = None
    steering: Steering | None = None
    earlier_steering: list[Steering] | None = None
    questions: list[Question] | None = None
    layers: list[AtLayer] | None = None

    @property
    def was_worked_on(self) -> bool:
        tried = self.samples, self.edit, self.earlier_edits, self.steering, self.questions
        return any((*tried, self.layers))


class Header(Checked):
    """What holds for a whole view. It is saved in the first record, as `view`."""

    format_version: int = VIEW_VERSION
    input: Read | None = None
    vectors: Model = Model()
    """The subject and its block."""
    makers: dict[str, Model] = Field(default_factory=dict)
    """The models that results name, by id."""


class View(Checked):
    source: Source | None
    records: Some[Row]
    models: dict[str, dict[str, Any]]
    figures: dict[str, float | None] = Field(default_factory=dict)
    input: Read | None = None
    makers: dict[str, Model] | None = None
    is_current: bool = False
    """Whether the running models made it, and so may check it."""
