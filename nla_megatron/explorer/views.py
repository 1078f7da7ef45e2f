"""A view: a text's or a file's records, as the page gets them and as it saves them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from typing import Any

from nla_megatron.data.row_readers import VECTOR
from nla_megatron.errors import InputError
from nla_megatron.explorer.protocol import Read, Source
from nla_megatron.explorer.subject import Subject
from nla_megatron.explorer.view_format import Answer, Header, Model, View
from nla_megatron.explorer.worker import Events
from nla_megatron.pages.text_page import cells_of, render_page, shades_of
from nla_megatron.results.records import Record, counts_of, json_line

UNKNOWN = "not recorded in the file that was opened"


def view_of(
    source: Source | None, records: Sequence[Record], models: Record, typed: Read | None
) -> dict[str, Any]:
    """Return what the page keeps of a text or a file."""
    shades, best = shades_of(records)
    return {
        "source": source and source.model_dump(),
        "input": typed and _input(typed),
        "records": records,
        "cells": cells_of(records),
        "shades": shades,
        "best": best,
        "models": models,
        "makers": {},
    }


def as_json_lines(subject: Subject, view: View) -> Events:
    """With the vectors, so that `score` can read it. Without them, if they are gone."""
    records = [row.record for row in view.records]
    origin = Model.of(view.models.get("vectors", {}))
    header = Header(input=view.input, vectors=origin, makers=view.makers or {}).record
    records[0]["view"] = header | ({"input": _input(view.input)} if view.input else {})
    try:
        if view.source:
            vectors = subject.vectors(view.source, places_of(view.source, records)).numpy()
            records = [r | {VECTOR: vector} for r, vector in zip(records, vectors, strict=True)]
    except InputError as error:
        yield {"warning": f"saved without vectors, since {error}"}
    for some in batched(records, 64):
        yield {"text": b"".join(map(json_line, some)).decode()}


def as_html(view: View, marks: Mapping[int, Record]) -> str:
    records = [row.record for row in view.records]
    summary: dict[str, Any] = {"vectors": {}} | _models_of(view) | counts_in(records) | view.figures
    return render_page(records, summary, marks)


def places_of(source: Source | None, records: Sequence[Record]) -> Sequence[int]:
    if source and source.ids:
        return [record.get("n_raw_tokens", 1) - 1 for record in records]
    return range(len(records))


def counts_in(records: Sequence[Record]) -> dict[str, Any]:
    return counts_of(record["status"] for record in records if "status" in record)


def _input(typed: Read) -> dict[str, Any]:
    return {"chat": typed.record["chat"]} if typed.chat else {"text": typed.text}


def _models_of(view: View) -> dict[str, Record]:
    """Name the models that made the results, which need not be those that are running."""
    written: list[Answer] = [
        answer
        for row in view.records
        for answer in (row, *(row.samples or ()), *(row.layers or ()), *(row.questions or ()))
        if answer.explanation is not None
    ]
    models: dict[str, Record] = dict(view.models)
    if (makers := view.makers) is not None:
        writers = (answer.made.verbalizer if answer.made else None for answer in written)
        scorers = (answer.scored_by for answer in written if answer.cosine is not None)
        models = {
            "vectors": view.models.get("vectors", {}),
            "verbalizer": _described(writers, makers),
            "reconstructor": _described(scorers, makers),
        }
    made = [answer.made for answer in written if answer.made]
    drawn: dict[str, set[float | None]] = {
        "temperature": {x.temperature for x in made} | {row.temperature for row in view.records},
        "max_new_tokens": {x.max_new_tokens for x in made},
    }
    settings = {
        name: ", ".join(f"{value:g}" for value in known)
        for name, values in drawn.items()
        if (known := sorted(value for value in values if value is not None))
    }
    return models | {"verbalizer": {**models.get("verbalizer", {}), **settings}}


def _described(ids: Iterable[str | None], makers: dict[str, Model]) -> Record:
    """The page lets no two named models of one role share a view, but an unnamed one may."""
    models = [makers.get(each or "") for each in ids]
    named = next((model.record for model in models if model), {"model": UNKNOWN} if models else {})
    if any(models) and None in models:
        return named | {"model": f"{named.get('model')}, and for {models.count(None)}, {UNKNOWN}"}
    return named
