"""The marks of what to believe, for all of a view that is saved as a page."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import accumulate

from nla_megatron.errors import InputError
from nla_megatron.evaluation.wording import details_of
from nla_megatron.explorer.judge import Judge
from nla_megatron.explorer.marks import marks_of
from nla_megatron.explorer.protocol import Mark, Source
from nla_megatron.explorer.subject import Subject
from nla_megatron.explorer.view_format import Row
from nla_megatron.explorer.worker import Turns
from nla_megatron.results.records import Record

CHECKED_BY_MODELS = 32
"""Explanations. Each takes a score for each sentence, and perhaps a continuation of the text."""


def mark_all(
    subject: Subject,
    judge: Judge | None,
    rows: Sequence[Row],
    source: Source | None,
    places: Sequence[int],
) -> Turns[dict[int, Record]]:
    """Return the marks by index. `source` is None unless the running models made the view.

    All explanations' words are checked. In a long view, the models check those that were worked on.
    """
    explained = [index for index, row in enumerate(rows) if row.explanation]
    chosen = explained
    if len(explained) > CHECKED_BY_MODELS:
        chosen = [index for index in explained if rows[index].was_worked_on][:CHECKED_BY_MODELS]
    found: dict[int, Record] = {}
    for index, (row, text) in enumerate(zip(rows, _texts_of(rows), strict=True)):
        if not row.explanation:
            continue
        samples = [x.explanation or "" for x in row.samples or () if x.status != "unfinished"]
        # Not validated, since a file's words may be longer than a request's.
        body = Mark.model_construct(
            source=None,
            place=places[index],
            explanation=row.explanation,
            text=text,
            samples=samples,
        )
        marks = None
        if source and index in chosen:
            # Such as words too long for the reconstructor. The page is worth saving all the same.
            with contextlib.suppress(InputError):
                marks = yield from marks_of(
                    subject, judge, body.model_copy(update={"source": source})
                )
        if marks is None:
            # Looking through the text is the slow part, and most explanations name nothing.
            sought = text if details_of(row.explanation, "") else None
            marks = yield from marks_of(subject, None, body.model_copy(update={"text": sought}))
            marks["words_only"] = True
        found[index] = marks | {"samples": len(samples)}
        yield
    return found


def _texts_of(rows: Sequence[Row]) -> Iterator[str | None]:
    """Yield what the subject had read at each row, if that is known."""
    for row, text in zip(rows, accumulate(row.token or "" for row in rows), strict=True):
        is_given = row.detokenized_text_truncated is not None or row.token is None
        yield row.detokenized_text_truncated if is_given else text
