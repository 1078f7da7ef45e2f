"""From a model and text to labelled activations."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import batched, chain, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow.parquet as pq
import torch.distributed as dist
from torch import Tensor

from nla_megatron import __version__
from nla_megatron.console import progress, remark, say
from nla_megatron.data.corpora import find_corpus
from nla_megatron.data.documents import Document, Unit, read_documents
from nla_megatron.data.omissions import BLANK, Omissions
from nla_megatron.data.paths import split_slice
from nla_megatron.data.row_readers import IDS, TEXT
from nla_megatron.data.sidecar import LAYER_FIELD, Sidecar
from nla_megatron.errors import InputError
from nla_megatron.extraction.continuations import Continuer
from nla_megatron.extraction.overlap import Consumer, ahead, one_thread
from nla_megatron.extraction.picking import Picking
from nla_megatron.extraction.training_files import part_table, write_datasets
from nla_megatron.extraction.unfinished import Unfinished
from nla_megatron.models.forward import Queued
from nla_megatron.prompts.markers import choose_marker, critic_suffix_ids
from nla_megatron.prompts.templates import (
    DEFAULT_AR_TEMPLATE,
    DEFAULT_AV_TEMPLATE,
    INJECT,
    LAYER_TAG,
    av_prompt,
)
from nla_megatron.prompts.tokenizing import Tokenizer
from nla_megatron.roles.extractor import Extractor
from nla_megatron.runtime.host_threads import one_host_thread
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank, use_layout
from nla_megatron.runtime.replicas import leads_its_copy, own_share, share_out
from nla_megatron.weights.model_source import ModelSource

PART_DOCUMENTS = 128
"""A part is what a copy of the model takes at a time, and the most that it loses to a kill."""

_OMISSIONS = b"omissions"


@dataclass(frozen=True, kw_only=True)
class Corpus:
    paths: Sequence[str]
    text_column: str
    label_column: str | None
    id_column: str | None
    unit: Unit
    config: str | None = None
    split: str | None = None
    keep: Sequence[str] = ()

    def __iter__(self) -> Iterator[Document]:
        return (document for path in self.paths for document in self.read(path))

    def read(self, path: str, **handlers: Any) -> Iterator[Document]:
        """Stream one of `paths`. The `handlers` are those of `read_documents`."""
        options = {name: value for name, value in vars(self).items() if name != "paths"}
        return read_documents(path, **options, **handlers)

    def announce(self) -> None:
        for path in self.paths:
            remark(f"reading {find_corpus(split_slice(path)[0], self.config, self.split)}")

    def survey(self, omissions: Omissions) -> tuple[int, str]:
        """Read it all, so that a bad row is met now. Return the documents' count and checksum."""
        self.announce()
        count, checksum, on_blank = 0, hashlib.sha256(), partial(omissions.add, BLANK)
        with progress("Reading", None, "documents") as bar:
            for document in chain(*(self.read(path, on_blank=on_blank) for path in self.paths)):
                count += 1
                checksum.update(ascii((document.id, document.text, document.label)).encode())
                bar.update()
        return count, checksum.hexdigest()[:12]


@dataclass(frozen=True)
class _Picked:
    """A part's documents, ready for the model."""

    sequences: list[list[int]]
    positions: list[list[int]]
    rows: list[dict[str, Any]]
    omissions: Omissions
    to_continue: list[dict[str, Any]]
    """Those of `rows` whose labels still lack the subject's continuation."""

    @classmethod
    def of(cls, documents: Sequence[Document], tokenizer: Tokenizer, picking: Picking) -> Self:
        part = cls([], [], [], Omissions(), [])
        for document in documents:
            tokens, labels = picking.pick(tokenizer, document)
            for reason in picking.omissions(tokenizer, document, tokens, len(labels)):
                part.omissions.add(reason, document.id)
            origin = {"doc_id": document.id, "held_out": picking.is_held_out(document)}
            part.sequences.append(tokens.ids)
            part.positions.append(list(labels))
            ids = np.array(tokens.ids, np.int32)
            for position, label in labels.items():
                context = {TEXT: tokens.text[: tokens.spans[position][1]], IDS: ids[: position + 1]}
                part.rows.append(origin | context | {"n_raw_tokens": position + 1, "label": label})
                if picking.continues(document, position, "subject"):
                    part.to_continue.append(part.rows[-1])
        return part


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
    unfinished, omissions = Unfinished(output, "extraction"), Omissions()
    documents, checksum = corpus.survey(omissions)
    unfinished.expect(
        {
            "the model's checksum": source.checksum,
            "the text's checksum": checksum,
            "the precision": str(layout.params_dtype),
            "--nla-extract-layer": layers[0] if len(layers) == 1 else layers,
        }
        | {f"--{name.replace('_', '-')}": value for name, value in asdict(picking).items()}
    )
    sidecar = _described(_with_prompts(source, sidecar, layers), source, corpus, picking, documents)
    _check_both_sides_have_rows(source.tokenizer, corpus, picking)

    use_layout(layout)
    parts = -(-documents // PART_DOCUMENTS)
    # One rank's view of the disk decides, since all must agree on what is left to do.
    missing = by_first_rank(lambda: unfinished.start(parts))
    if done := parts - len(missing):
        say(f"resuming from {unfinished.folder}: {done} of {parts} parts are done.")

    def merge(counts: Iterator[int]) -> None:
        """Each count says how many parts, from the first on, are now saved."""
        if dist.get_rank():
            return
        numbers = (n for start, end in pairwise(chain([0], counts)) for n in range(start, end))
        with unfinished.finishing() as folder:
            train, held_out = write_datasets(map(unfinished.file, numbers), layers, folder, sidecar)
            for file in map(unfinished.file, range(parts)):
                omissions.merge(json.loads(pq.read_metadata(file).metadata.get(_OMISSIONS, "{}")))
        for sentence in omissions.sentences():
            say(sentence)
        across = "over" if sidecar.layers else "for each of"
        each = f", {across} {len(layers)} layers" if len(layers) > 1 else ""
        say(
            f"wrote {train:,} training and {held_out:,} held-out rows{each}, from {documents:,} "
            f"documents, to {output}"
        )

    with Consumer(merge) as merger:
        if missing:
            jobs = (job for n, job in enumerate(batched(corpus, PART_DOCUMENTS)) if n in missing)
            picks = (_Picked.of(job, source.tokenizer, picking) for job in own_share(jobs))
            with (
                ahead(picks, 2) as picked,
                Extractor(source, layer=layers, **vars(layout)) as extractor,
                one_host_thread(),
                unfinished.filling(),
                progress("Extracting", parts, "parts", done=done) as bar,
            ):
                labelled = _continued(picked, source, picking, layout)
                for count in _save_parts(extractor, layers, labelled, sorted(missing), unfinished):
                    merger.put(count)
                    bar.update()
        if dist.get_world_size() > 1:
            dist.barrier()
        merger.put(parts)
        by_first_rank(merger.finish)


def _continued(
    picked: Iterator[_Picked], source: ModelSource, picking: Picking, layout: Layout
) -> Iterator[_Picked]:
    """All ranks call this, also those that get no part: an engine is made by all together."""
    if picking.continuation_from != "subject":
        return picked
    assert picking.continuation_tokens
    continuer = Continuer(source, layout, picking.max_context, picking.continuation_tokens)

    def continued(part: _Picked) -> _Picked:
        continuer.extend(part.to_continue)
        return part

    return map(continued, picked)


def _save_parts(
    extractor: Extractor,
    layers: Sequence[int],
    picked: Iterator[_Picked],
    numbers: Sequence[int],
    unfinished: Unfinished,
) -> Iterator[int]:
    """For each of `numbers`, yield a count of parts, from the first on, that are saved by then.

    `picked` are this copy's own. The GPU has the next before anything waits for the last.
    """
    saving, leads = deque[Future[int]](), leads_its_copy()

    def save(number: int, part: _Picked, queued: Queued[Tensor]) -> int:
        vectors = queued()  # on every rank, so that all meet an overflow
        if leads:
            noted = {_OMISSIONS: json.dumps(part.omissions.record())}
            table = part_table(part.rows, layers, vectors).replace_schema_metadata(noted)
            with unfinished.saving(number) as file:
                pq.write_table(table, file, use_dictionary=False)
        return number + 1

    def work(number: int) -> int:
        part = next(picked)
        queued = extractor.queue_vectors_at(part.sequences, part.positions)
        saving.append(thread.submit(save, number, part, queued))
        return saving.popleft().result() if len(saving) > 1 else 0

    with one_thread() as thread:
        yield from share_out(work, numbers)
        for last in saving:
            last.result()


def _with_prompts(source: ModelSource, sidecar: Sidecar, layers: Sequence[int]) -> Sidecar:
    template = sidecar.av_template or DEFAULT_AV_TEMPLATE
    ar_template = sidecar.ar_template or DEFAULT_AR_TEMPLATE
    suffix = critic_suffix_ids(source.tokenizer, ar_template)
    if (slots := av_prompt(Sidecar(av_template=template)).count(INJECT)) != 1:
        raise InputError(f"--prompt-template has {slots} slots for a vector. Keep one.")
    if LAYER_FIELD.search(template):
        sidecar, ar_template = replace(sidecar, layers=tuple(layers)), LAYER_TAG + ar_template
    prompts = {sidecar.at(layer).with_layer(template) for layer in layers}
    (char, marker), *others = {choose_marker(source.tokenizer, prompt) for prompt in prompts}
    if others:
        raise InputError("--prompt-template has {layer} next to the vector. Put text between them.")
    return replace(
        sidecar,
        av_template=template.replace(INJECT, "{injection_char}"),
        injection_char=char,
        marker=marker,
        ar_template=ar_template,
        critic_suffix_ids=suffix,
    )


def _described(
    sidecar: Sidecar, source: ModelSource, corpus: Corpus, picking: Picking, documents: int
) -> Sidecar:
    return replace(
        sidecar,
        d_model=source.architecture.width,
        base_model=source.lasting_name,
        shows_whitespace=picking.show_whitespace,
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
