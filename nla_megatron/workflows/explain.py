"""Explaining a file's vectors or a text's tokens, with one model in memory at a time."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import batched
from pathlib import Path

import torch
import torch.distributed as dist

from nla_megatron.console import is_first_rank, say
from nla_megatron.errors import InputError
from nla_megatron.formats.activations import VECTOR
from nla_megatron.formats.prompts import ar_prompt, av_prompt
from nla_megatron.formats.sidecar import Sidecar
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.source import ModelSource, open_model
from nla_megatron.serving.contract import check_sampling
from nla_megatron.serving.settings import serving_sidecar
from nla_megatron.serving.verbalizer import Verbalizer
from nla_megatron.workflows.metrics import Scores
from nla_megatron.workflows.page import write_page
from nla_megatron.workflows.results import Record, write_records
from nla_megatron.workflows.score import Reconstructor
from nla_megatron.workflows.states import progress
from nla_megatron.workflows.vectors import TextVectors, Vectors

CALL_ROWS = 1024
"""Enough to keep the engine's batch full for most of each call."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    temperature: float
    top_p: float
    max_new_tokens: int
    seed: int

    def __post_init__(self) -> None:
        check_sampling(self.temperature, 0, self.top_p, self.max_new_tokens)


def verbalizer_sidecar(source: ModelSource, flags: Sidecar) -> Sidecar:
    """Settle the verbalizer's settings now, since another model may be loaded before it is."""
    if source.architecture.has_value_head:
        raise InputError(
            f"{source.name} is a reconstructor. Name the verbalizer first, and this one with "
            "--reconstructor."
        )
    width = source.architecture.width
    sidecar = serving_sidecar(flags, source.sidecar, source.tokenizer, width=width)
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
    load_verbalizer: Callable[[], Verbalizer],
    decoding: Decoding,
    reconstructor: Reconstructor | None,
    layout: Layout,
    *,
    output: Path | None,
    page: Path | None,
) -> None:
    """Write a record for each vector to `output`, or else to stdout, and the text as a `page`."""
    if isinstance(vectors, TextVectors):
        vectors.read(layout)
        _free_memory()
    texts = _verbalize(load_verbalizer(), vectors, decoding)
    _free_memory()

    scores = None
    if reconstructor:
        if output:
            # Generating is the costly part, so it is safe on disk before any rank can fail.
            write_records(_records(vectors, texts, None, with_vectors=True), output)
            say(f"wrote the explanations to {output}, without scores for now.")
            dist.barrier()
        scores = reconstructor.score(lambda i: ar_prompt(texts[i], reconstructor.sidecar), layout)
        summary = scores.summary().items()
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
            # Seeded by its row in the file, a vector reads the same in whichever slice it is.
            seed = decoding.seed + vectors.origin(rows[0])["row"]
            texts += verbalizer.explain(vectors.take(rows), **asdict(decoding) | {"seed": seed})
            bar.update(len(rows))
    return texts


def _records(
    vectors: Vectors, texts: list[str], scores: Scores | None, *, with_vectors: bool
) -> Iterator[Record]:
    for row, text in enumerate(texts):
        record = vectors.origin(row) | {"explanation": text} | (scores.rows[row] if scores else {})
        yield record | {VECTOR: vectors.take([row])[0].numpy()} if with_vectors else record


def _free_memory() -> None:
    from megatron.core.transformer.cuda_graphs import delete_cuda_graphs

    delete_cuda_graphs()  # Megatron's global record of them would keep the model alive
    gc.collect()  # a model's hooks make cycles
    torch.cuda.empty_cache()
