"""Explaining chosen tokens of a whole corpus, a part at a time."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nla_megatron import __version__
from nla_megatron.auditing.models import Models, Sources
from nla_megatron.auditing.rows import COLUMNS, Activations, Sampling
from nla_megatron.auditing.scan_folder import FORMAT_VERSION, UnfinishedScan, read_shard
from nla_megatron.auditing.survey import Selection, Source, Survey
from nla_megatron.console import is_first_rank, progress, say
from nla_megatron.errors import InputError
from nla_megatron.explaining.explain import settings_of
from nla_megatron.results.records import in_words, print_records
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank, use_layout
from nla_megatron.runtime.replicas import copies, share_out

type Part = tuple[int, list[Source]]


class Scan:
    """All ranks make one, which checks all that needs no weights, and then `run` it."""

    def __init__(
        self,
        sources: Sources,
        selection: Selection,
        sampling: Sampling,
        layout: Layout,
        output: Path,
        *,
        with_vectors: bool,
    ) -> None:
        self._sources, self._selection, self._sampling = sources, selection, sampling
        self._layout, self._with_vectors = layout, with_vectors
        for column in selection.corpus.keep:
            if column.lower() in (*COLUMNS, "corpus", "text"):
                raise InputError(f"--keep {column}: a scan has its own column of that name.")
        self._folder = UnfinishedScan(output)
        survey = self._survey = Survey(selection, sampling)
        self._settings = settings_of(sources.sidecar, sampling.decoding, layout) | {
            "at": str(selection.choice),
            "layer": sources.layer,
            "samples": sampling.samples,
            "seed": sampling.seed,
            "max_context": selection.max_context,
            "too_long": "skip" if selection.skips_long else "cut",
            "keep": list(selection.corpus.keep),
            "vectors": with_vectors,
        }
        models = {f"the {role}'s checksum": m.checksum for role, m in sources.by_role.items()}
        corpus = {"the corpus": selection.corpus.paths, "its checksum": survey.checksum}
        self._folder.expect(
            {"the models": list(sources.by_role)} | models | self._settings | corpus
        )

    def run(self) -> None:
        survey, folder = self._survey, self._folder
        for sentence in survey.omissions.sentences():
            say(sentence)
        total, parts = sum(survey.part_rows), len(survey.part_rows)
        unread = f", with {survey.tokens_unread:,} tokens cut off" if survey.tokens_unread else ""
        say(f"{total:,} explanations are to be made, of {survey.documents:,} documents{unread}.")
        use_layout(self._layout)
        # One rank's view of the disk decides, since all must agree on what is left to do.
        missing = by_first_rank(lambda: folder.start(parts))
        if done := parts - len(missing):
            say(f"resuming from {folder.folder}: {done} of {parts} parts are done.")
        if missing:
            generates = self._selection.choice.needs_logits
            with (
                folder.filling(),
                Models(self._sources, self._layout, generates=generates) as models,
            ):
                self._fill(models, missing)
        by_first_rank(self._finish)

    def _fill(self, models: Models, missing: set[int]) -> None:
        """Each copy of the subject reads one part, and then all copies explain those together."""
        sizes = self._survey.part_rows
        left, start = sum(sizes[number] for number in missing), time.monotonic()
        with progress("Scanning", sum(sizes), "explanations", done=sum(sizes) - left) as bar:
            for turn, parts in enumerate(batched(self._parts(missing), copies().size())):
                documents, read = zip(
                    *share_out(lambda p: self._read(models, p), parts), strict=True
                )
                rows, _ = Activations.joined(read).explained(
                    models, self._sampling, with_vectors=self._with_vectors
                )
                if is_first_rank():
                    self._save([number for number, _ in parts], documents, rows)
                bar.update(len(rows))
                if turn == 0 and (rest := left - len(rows)):
                    rate = len(rows) / (time.monotonic() - start)
                    wait = timedelta(seconds=round(rest / rate))
                    say(f"at {rate:,.1f} explanations a second, the rest will take about {wait}.")

    def _parts(self, wanted: set[int]) -> Iterator[Part]:
        ends = self._survey.part_ends
        parts = groupby(self._selection.documents(), lambda source: bisect_right(ends, source[0]))
        return ((number, list(sources)) for number, sources in parts if number in wanted)

    def _read(self, models: Models, part: Part) -> tuple[pa.Table, Activations]:
        selection, (number, sources) = self._selection, part
        corpora = {index: path for index, path, _ in sources}
        chosen = [c for index, _, document in sources if (c := selection.choose(index, document))]
        tokens = sum(selection.choice.count(each.positions) for each in chosen)
        if tokens * self._sampling.samples != self._survey.part_rows[number]:
            raise InputError("the corpus changed while it was scanned. Put it back as it was.")
        documents = [each.transcript.document for each in chosen]
        table = {
            "doc_index": [each.doc_index for each in chosen],
            "doc_id": [document.id for document in documents],
            "corpus": [corpora[each.doc_index] for each in chosen],
            **self._survey.kept_columns(documents),
            "text": [each.transcript.tokens.text for each in chosen],
        }
        return pa.table(table), Activations.read(models, chosen, selection.choice)

    def _save(self, numbers: list[int], documents: tuple[pa.Table, ...], rows: pa.Table) -> None:
        start = 0
        for number, about in zip(numbers, documents, strict=True):
            own = rows.slice(start, self._survey.part_rows[number])
            start += len(own)
            of_row = np.searchsorted(about["doc_index"].to_numpy(), own["doc_index"].to_numpy())
            for name in ("corpus", *self._selection.corpus.keep):
                own = own.append_column(name, about[name].take(of_row))
            self._folder.save(number, about, own)

    def _finish(self) -> None:
        survey, statuses = self._survey, Counter[str]()
        for number in range(len(survey.part_rows)):
            statuses.update(read_shard(self._folder.file(number), ["status"])["status"].to_pylist())
        summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "created_by": f"nla-megatron {__version__} scan",
            "documents": survey.documents,
            "rows": sum(survey.part_rows),
            "cut_off": statuses["cut_off"],
            "empty": statuses["empty"],
            "tokens_read": survey.tokens_read,
            "tokens_unread": survey.tokens_unread,
            "parts": len(survey.part_rows),
            "omissions": survey.omissions.record(),
            "models": {role: m.lasting_name for role, m in self._sources.by_role.items()},
            "makers": self._sources.makers(self._layout),
            "settings": self._settings,
        }
        self._folder.finish(summary, survey.omitted)
        print_records([summary])
        say(f"wrote {in_words(summary)}, to {self._folder.output}")
