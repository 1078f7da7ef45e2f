"""From a model and text to labelled activations."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import batched
from pathlib import Path

import pyarrow as pa
import torch.distributed as dist

from nla_megatron import __version__
from nla_megatron.console import progress, remark, say
from nla_megatron.data.corpora import find_corpus
from nla_megatron.data.documents import Document, Unit, read_documents
from nla_megatron.data.paths import split_slice
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.markers import choose_marker, critic_suffix_ids
from nla_megatron.prompts.templates import (
    DEFAULT_AR_TEMPLATE,
    DEFAULT_AV_TEMPLATE,
    INJECT,
    av_prompt,
)
from nla_megatron.prompts.tokenizing import Tokenizer
from nla_megatron.roles.extractor import Extractor
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank, use_layout
from nla_megatron.runtime.replicas import leads_its_copy, share_out
from nla_megatron.weights.model_source import ModelSource
from nla_megatron.workflows.picking import Picking
from nla_megatron.workflows.resuming import Unfinished
from nla_megatron.workflows.training_files import part_table, write_datasets

PART_DOCUMENTS = 128
"""A part is what a copy of the model takes at a time, and the most that it loses to a kill."""


@dataclass(frozen=True, kw_only=True)
class Corpus:
    paths: Sequence[str]
    text_column: str
    label_column: str | None
    id_column: str | None
    unit: Unit
    config: str | None = None
    split: str | None = None

    def __iter__(self) -> Iterator[Document]:
        options = {name: value for name, value in vars(self).items() if name != "paths"}
        for path in self.paths:
            yield from read_documents(path, **options)

    def survey(self) -> tuple[int, str]:
        """Read it all, so that a bad row is met now. Return the documents' count and checksum."""
        for path in self.paths:
            remark(f"reading {find_corpus(split_slice(path)[0], self.config, self.split)}")
        count, checksum = 0, hashlib.sha256()
        with progress("Reading", None, "documents") as bar:
            for document in self:
                count += 1
                checksum.update(ascii((document.id, document.text, document.label)).encode())
                bar.update()
        return count, checksum.hexdigest()[:12]


def extract(
    source: ModelSource,
    layers: Sequence[int],
    corpus: Corpus,
    picking: Picking,
    sidecar: Sidecar,
    output: Path,
    layout: Layout,
) -> None:
    """Write the outputs of some blocks to the new folder `output`, or resume."""
    for layer in layers:
        source.architecture.up_to(layer)
    unfinished = Unfinished(output)
    documents, checksum = corpus.survey()
    unfinished.expect(
        {
            "the model's checksum": source.checksum,
            "the text's checksum": checksum,
            "the precision": str(layout.params_dtype),
            "--nla-extract-layer": layers[0] if len(layers) == 1 else layers,
        }
        | {f"--{name.replace('_', '-')}": value for name, value in asdict(picking).items()}
    )
    sidecar = _described(_with_prompts(source, sidecar), source, corpus, picking, documents)
    _check_both_sides_have_rows(source.tokenizer, corpus, picking)

    use_layout(layout)
    parts = [unfinished.part(number) for number in range(-(-documents // PART_DOCUMENTS))]
    # One rank's view of the disk decides, since all must agree on what is left to do.
    missing = by_first_rank(lambda: unfinished.start(len(parts)))
    if done := len(parts) - len(missing):
        say(f"resuming from {unfinished.folder}: {done} of {len(parts)} parts are done.")

    def work(job: tuple[int, Sequence[Document]]) -> None:
        table = _extract_part(extractor, layers, source.tokenizer, picking, job[1])
        if leads_its_copy():
            unfinished.save(job[0], table)

    def merge() -> None:
        with unfinished.finishing() as folder:
            train, held_out = write_datasets(parts, layers, folder, sidecar)
        each = f", for each of {len(layers)} layers" if len(layers) > 1 else ""
        say(
            f"wrote {train:,} training and {held_out:,} held-out rows{each}, from {documents:,} "
            f"documents, to {output}"
        )

    if missing:
        jobs = (job for job in enumerate(batched(corpus, PART_DOCUMENTS)) if job[0] in missing)
        with (
            Extractor(source, layer=layers, **vars(layout)) as extractor,
            progress("Extracting", len(parts), "parts", done=done) as bar,
        ):
            for _ in share_out(work, jobs):
                bar.update()
    dist.barrier()
    by_first_rank(merge)


def _extract_part(
    extractor: Extractor,
    layers: Sequence[int],
    tokenizer: Tokenizer,
    picking: Picking,
    documents: Sequence[Document],
) -> pa.Table:
    picks = [picking.pick(tokenizer, document) for document in documents]
    rows = [
        {
            "doc_id": document.id,
            "n_raw_tokens": position + 1,
            "detokenized_text_truncated": tokens.text[: tokens.spans[position][1]],
            "label": label,
            "held_out": picking.is_held_out(document),
        }
        for document, (tokens, labels) in zip(documents, picks, strict=True)
        for position, label in labels.items()
    ]
    sequences, positions = [t.ids for t, _ in picks], [list(labels) for _, labels in picks]
    return part_table(rows, layers, extractor.vectors_at(sequences, positions))


def _with_prompts(source: ModelSource, sidecar: Sidecar) -> Sidecar:
    template = sidecar.av_template or DEFAULT_AV_TEMPLATE
    if (slots := av_prompt(Sidecar(av_template=template)).count(INJECT)) != 1:
        raise InputError(f"--prompt-template has {slots} slots for a vector. Keep one.")
    char, marker = choose_marker(source.tokenizer, template)
    return replace(
        sidecar,
        av_template=template.replace(INJECT, "{injection_char}"),
        injection_char=char,
        marker=marker,
        ar_template=DEFAULT_AR_TEMPLATE,
        critic_suffix_ids=critic_suffix_ids(source.tokenizer, DEFAULT_AR_TEMPLATE),
    )


def _described(
    sidecar: Sidecar, source: ModelSource, corpus: Corpus, picking: Picking, documents: int
) -> Sidecar:
    return replace(
        sidecar,
        d_model=source.architecture.width,
        base_model=source.lasting_name,
        provenance={
            "corpus": ", ".join(corpus.paths),
            "corpus_slice": {"start": 0, "length": documents},
            "positions_per_doc": picking.positions_per_document or 1,
            "created_by": f"nla-megatron {__version__} extract",
        },
    )


def _check_both_sides_have_rows(tokenizer: Tokenizer, corpus: Corpus, picking: Picking) -> None:
    found: set[bool] = set()
    wanted = {False, picking.held_out > 0}
    for document in corpus:
        side = picking.is_held_out(document)
        if side not in found and picking.pick(tokenizer, document)[1]:
            found.add(side)
        if found == wanted:
            return
    if not found:
        raise InputError(
            f"no document has a {'whole word' if picking.whole_words else 'token'} with "
            f"{picking.min_context} to {picking.max_context} tokens of context. Lower "
            "--min-context, make longer documents of plain text with --document, or check --roles."
        )
    raise InputError(
        f"with --held-out {picking.held_out}, every usable document fell on the "
        f"{'held-out' if True in found else 'training'} side. Give more documents, change the "
        "share, or pass --held-out 0 to keep them all for training."
    )
