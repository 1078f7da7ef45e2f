"""Explaining a file's vectors or a text's tokens, with one model in memory at a time."""

from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import torch.distributed as dist

from nla_megatron.console import is_first_rank, progress, say
from nla_megatron.data.precedence import Overrides
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.generation.requests import Decoding, seed_of
from nla_megatron.prompts.markers import settle_marker
from nla_megatron.prompts.templates import av_prompt
from nla_megatron.roles.metrics import Scores
from nla_megatron.roles.verbalizer import Verbalizer
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource, open_model
from nla_megatron.workflows.page import write_page
from nla_megatron.workflows.results import Record, row_scores, summary_of, write_records
from nla_megatron.workflows.scoring import Scoring
from nla_megatron.workflows.vector_sources import TextVectors, Vectors

CALL_ROWS = 1024
"""Enough to keep the engine's batch full for most of each call."""


def verbalizer_sidecar(source: ModelSource, overrides: Overrides) -> Sidecar:
    """Settle the verbalizer's settings now, since another model may be loaded before it is."""
    if source.architecture.has_value_head:
        raise InputError(
            f"{source.name} is a reconstructor. Name the verbalizer first, and this one with "
            "--reconstructor."
        )
    width = source.architecture.width
    sidecar = settle_marker(overrides, source.sidecar, source.tokenizer, width=width)
    av_prompt(sidecar)
    return sidecar


def text_vectors(text: str, base_model: str | None, sidecar: Sidecar) -> TextVectors:
    """The text is read by the model that the verbalizer explains, never by the verbalizer."""
    if not (name := base_model or sidecar.base_model):
        raise InputError("no sidecar says which model is to read --text. Pass --base-model.")
    if sidecar.extract_layer is None:
        raise InputError("no sidecar says which block is explained. Pass --nla-extract-layer K.")
    try:
        source = open_model(name)
    except InputError as error:
        raise InputError(f"the base model: {error} Name another with --base-model.") from None
    return TextVectors(text, source, sidecar.extract_layer)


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
    if isinstance(vectors, TextVectors):
        vectors.read(layout)
    with Verbalizer(
        source,
        sidecar=overrides.sidecar,
        mode=overrides.mode,
        inject_layer=overrides.inject_layer,
        injection_scale=overrides.injection_scale,
        **vars(layout),
    ) as verbalizer:
        texts = _verbalize(verbalizer, vectors, decoding)

    scores = None
    if scoring:
        if output:
            # Generating is the costly part, so it is safe on disk before any rank can fail.
            write_records(_records(vectors, texts, None, with_vectors=True), output)
            say(f"wrote the explanations to {output}, without scores for now.")
            dist.barrier()
        scores = scoring.run(texts.__getitem__, layout)
        summary = summary_of(scores).items()
        say(", ".join(f"{name} {x:.3f}" for name, x in summary if isinstance(x, float)))

    write_records(_records(vectors, texts, scores, with_vectors=bool(output)), output)
    if page and is_first_rank():
        caption = f"The output of block {vectors.layer} of {vectors.name}, in words."
        write_page(list(_records(vectors, texts, scores, with_vectors=False)), caption, page)
    for path in filter(None, (output, page)):
        say(f"wrote {len(texts):,} explanations to {path}")


def _verbalize(verbalizer: Verbalizer, vectors: Vectors, decoding: Decoding) -> list[str]:
    texts: list[str] = []
    with progress("Explaining", len(vectors), "rows") as bar:
        for rows in batched(range(len(vectors)), CALL_ROWS):
            texts += verbalizer.explain(
                vectors.take(rows),
                temperature=decoding.temperature,
                top_p=decoding.top_p,
                max_new_tokens=decoding.max_new_tokens,
                # Seeded by its row in the file, a vector reads the same in whichever slice it is.
                seed=seed_of(decoding.seed, vectors.origin(rows[0])["row"]),
            )
            bar.update(len(rows))
    return texts


def _records(
    vectors: Vectors, texts: list[str], scores: Scores | None, *, with_vectors: bool
) -> Iterator[Record]:
    for row, text in enumerate(texts):
        record = (
            vectors.origin(row)
            | {"explanation": text}
            | (row_scores(scores, row) if scores else {})
        )
        yield record | {VECTOR: vectors.take([row])[0].numpy()} if with_vectors else record
