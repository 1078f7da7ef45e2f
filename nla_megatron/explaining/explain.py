"""Explaining a file's vectors or a text's tokens, with one model in memory at a time."""

from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

from nla_megatron.console import is_first_rank, say
from nla_megatron.data.atomic import writing
from nla_megatron.data.precedence import Overrides
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.explaining.score import Scoring
from nla_megatron.generation.requests import Decoding, independent_seed
from nla_megatron.pages.text_page import write_page
from nla_megatron.prompts.markers import settle_marker
from nla_megatron.prompts.templates import av_prompt
from nla_megatron.results.parts import Parts, in_parts
from nla_megatron.results.records import (
    Record,
    counts_of,
    in_words,
    print_records,
    with_samples_folded,
    write_records,
)
from nla_megatron.results.vectors import Vectors
from nla_megatron.roles.verbalizer import Verbalizer
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank, use_layout
from nla_megatron.weights.model_source import AdapterBase, ModelSource, open_subject

type Answers = list[tuple[str, ...]]
"""Each row's explanation and status."""


def verbalizer_sidecar(source: ModelSource, overrides: Overrides) -> Sidecar:
    """Settle the verbalizer's settings now, since another model may be loaded before it is."""
    if source.architecture.has_value_head:
        raise InputError(
            f"{source.name} is a reconstructor. Name the verbalizer first, and this one with "
            "--reconstructor."
        )
    width = source.architecture.width
    sidecar = settle_marker(overrides, source.sidecar, source.tokenizer, width=width)
    av_prompt(sidecar.example)
    return sidecar


def load_verbalizer(source: ModelSource, overrides: Overrides, layout: Layout) -> Verbalizer:
    settings = {name: value for name, value in vars(overrides).items() if name != "role"}
    return Verbalizer(source, **settings, **vars(layout))


def subject_of(
    base_model: str | None, sidecar: Sidecar, adapter_base: AdapterBase
) -> tuple[ModelSource, int]:
    """Return the model that the verbalizer explains, which is never itself, and the block."""
    if not (name := base_model or sidecar.base_model):
        raise InputError("no sidecar says which model is to read the text. Pass --base-model.")
    if sidecar.extract_layer is None:
        raise InputError("no sidecar says which block is explained. Pass --nla-extract-layer K.")
    try:
        return open_subject(name, adapter_base), sidecar.extract_layer
    except InputError as error:
        raise InputError(f"the base model: {error} Name another with --base-model.") from None


def explain(
    vectors: Vectors,
    source: ModelSource,
    overrides: Overrides,
    decoding: Decoding,
    scoring: Scoring | None,
    layout: Layout,
    *,
    output: Path | None,
    page: Path | None,
) -> None:
    """Write a record for each vector to `output`, or else to stdout, and the text as a `page`."""
    use_layout(layout)
    settings = settings_of(verbalizer_sidecar(source, overrides), decoding, layout)
    key = (source.checksum, vectors.checksum(), settings)
    parts = Parts[Answers](in_parts(len(vectors)), output, key)
    model = {"model": source.lasting_name} | ({"fp8": True} if source.fp8 else {})
    report = _Report(vectors, parts, model | settings)

    def show(rows: range) -> None:
        if is_first_rank() and not (output or scoring):
            print_records(report.records_of(rows))

    load = partial(load_verbalizer, source, overrides, layout)
    parts.make("Explaining", load, partial(verbalize, vectors, decoding), show)

    if scoring:
        if output:  # generating is the costly part, so it can be read even if scoring fails
            by_first_rank(lambda: report.write(output, report.summary(None), None))
            say(f"wrote the explanations to {output}, without scores for now.")
        scoring.run(report.texts_of, parts.key, output, layout)
    by_first_rank(lambda: report.finish(scoring, output, page))


def settings_of(sidecar: Sidecar, decoding: Decoding, layout: Layout) -> dict[str, Any]:
    """Return all that shapes an explanation, besides the model and the vector."""
    if sidecar.mode == "add":
        injection: dict[str, Any] = {"inject_layer": sidecar.inject_layer}
    else:
        injection = {"injection_scale": sidecar.injection_scale or "raw"}
    return {
        "mode": sidecar.mode,
        **injection,
        "prompt": av_prompt(sidecar),
        **{n: getattr(decoding, n) for n in ("temperature", "top_p", "max_new_tokens", "seed")},
        "precision": str(layout.params_dtype).removeprefix("torch."),
    }


def verbalize(
    vectors: Vectors,
    decoding: Decoding,
    verbalizer: Verbalizer,
    rows: range,
    layer: int | None = None,
) -> Answers:
    # Seeded by its row in the file, a vector reads the same in whichever slice it is.
    seed = decoding.seed or 0
    seeds = [
        independent_seed(seed, place["row"], place["sample"])
        if place.get("sample")
        else seed + place["row"]
        for place in map(vectors.origin, rows)
    ]
    explanations = verbalizer.explain_with_status(
        vectors.take(rows), **decoding.keywords, seed=seeds, layer=layer
    )
    return list(map(astuple, explanations))


class _Report:
    """Reads the explanations back from their parts, on rank 0."""

    def __init__(self, vectors: Vectors, parts: Parts[Answers], verbalizer: Record) -> None:
        self._vectors, self._parts, self._verbalizer = vectors, parts, verbalizer

    def texts_of(self, rows: range) -> list[str]:
        """All ranks call this one."""
        return [text for text, _ in self._parts.on_every_rank(rows)]

    def records_of(self, rows: range) -> Iterator[dict[str, Any]]:
        for row, (text, status) in zip(rows, self._parts[rows], strict=True):
            yield self._vectors.origin(row) | {"explanation": text, "status": status}

    def records(self, scoring: Scoring | None) -> Iterator[dict[str, Any]]:
        scores = scoring.rows() if scoring else iter(())
        for rows in self._parts.slices:
            for record in self.records_of(rows):
                yield {**record, **next(scores, {})}

    def summary(self, scoring: Scoring | None) -> dict[str, Any]:
        parts = self._parts
        counts = counts_of(status for rows in parts.slices for _, status in parts[rows])
        origin = self._vectors.history | {"verbalizer": self._verbalizer}
        return counts | (scoring.summary() if scoring else {}) | origin

    def write(self, output: Path, summary: Record, scoring: Scoring | None) -> None:
        numbered = enumerate(self.records(scoring))
        records = (record | self._vectors.stored(row) for row, record in numbered)
        with writing(output, self._parts.store.kept):
            write_records(records, output, self._vectors, summary)

    def finish(self, scoring: Scoring | None, output: Path | None, page: Path | None) -> None:
        summary = self.summary(scoring)
        if output:
            self.write(output, summary, scoring)
        elif scoring:
            print_records(self.records(scoring))
        if page:
            write_page(with_samples_folded(self.records(scoring)), summary, page)
        for path in filter(None, (output, page)):
            say(f"wrote {summary['rows']:,} explanations to {path}")
        say(in_words(summary))
        if summary["cut_off"]:
            say("warning: raise --max-new-tokens to let the explanations that were cut off finish.")
        if scoring:
            scoring.parts.store.delete()
        self._parts.store.delete()
