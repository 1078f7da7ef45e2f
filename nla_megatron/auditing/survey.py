"""The pass before a scan, which needs no weights: what will be explained, and in which parts."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import torch

from nla_megatron.auditing.choice import Choice
from nla_megatron.auditing.rows import Chosen, Sampling
from nla_megatron.auditing.transcript import Transcript
from nla_megatron.console import progress
from nla_megatron.data.documents import Document
from nla_megatron.data.omissions import BLANK, Omissions, left_out_by_template
from nla_megatron.errors import InputError
from nla_megatron.extraction.extract import Corpus
from nla_megatron.prompts.tokenizing import Tokenizer
from nla_megatron.prompts.turns import unwritten

GPU_PART_ROWS, CPU_PART_ROWS = 8192, 512
"""The engine's batch drains at the end of a part, so a part is several batches long."""

PART_TOKENS = 2**19
"""Or so many tokens end it, since they are all in memory at once."""

BAD = "are bad, and skipped"

type Source = tuple[int, str, Document]
"""A document's number in the whole scan, the corpus that it is from, and itself."""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """All that decides which tokens a scan explains."""

    corpus: Corpus
    tokenizer: Tokenizer
    choice: Choice
    seed: int
    max_context: int
    skips_long: bool
    skips_bad: bool

    def documents(self, note: Callable[[str, str], None] = lambda *_: None) -> Iterator[Source]:
        """`note` gets the reason and the name of each row that is left out."""
        handlers = {"on_blank": partial(note, BLANK), "on_bad": partial(self.meet_bad, note)}
        paths = self.corpus.paths
        found = ((path, d) for path in paths for d in self.corpus.read(path, **handlers))
        return ((index, path, document) for index, (path, document) in enumerate(found))

    def choose(
        self, index: int, document: Document, note: Callable[[str, str], None] = lambda *_: None
    ) -> Chosen | None:
        """Return None, and `note` why, if the document gives no row."""
        awaits_answer = self.choice.awaits_answer
        try:
            read = Transcript(
                document, self.tokenizer, self.max_context, awaits_answer=awaits_answer
            )
            positions = self.choice.positions(read, self.seed, index)
        except InputError as error:
            self.meet_bad(note, InputError(f"the document {document.id}: {error}"))
            return None
        if read.unread:
            fate = "are skipped" if self.skips_long else "are read only that far"
            note(f"have over {self.max_context:,} tokens, and {fate}", document.id)
            if self.skips_long:
                return None
        if not positions:
            note(f"gave no row, having no token for --at {self.choice}", document.id)
            return None
        return Chosen(index, read, positions)

    def meet_bad(self, note: Callable[[str, str], None], error: InputError) -> None:
        if not self.skips_bad:
            raise InputError(f"{error} To go on without such rows, pass --skip-bad.") from None
        note(BAD, str(error))


class Survey:
    """Reads and tokenizes everything, so that a bad transcript is met before a model loads."""

    def __init__(self, selection: Selection, sampling: Sampling) -> None:
        self.omissions = Omissions()
        self.omitted: list[tuple[str, str]] = []
        """Each reason with the document that it held for."""
        self.part_ends: list[int] = []
        """For each part, the `doc_index` after its last document."""
        self.part_rows: list[int] = []
        self.documents = self.tokens_read = self.tokens_unread = 0
        self._kinds = {column: set[type]() for column in selection.corpus.keep}

        selection.corpus.announce()
        checksum, in_part = hashlib.sha256(), PART_TOKENS
        most_rows = GPU_PART_ROWS if torch.cuda.is_available() else CPU_PART_ROWS
        with progress("Reading", None, "documents") as bar:
            for index, _, document in selection.documents(self._note):
                checksum.update(ascii((document.id, document.text, document.kept)).encode())
                bar.update()
                if chosen := selection.choose(index, document, self._note):
                    if in_part >= PART_TOKENS or self.part_rows[-1] >= most_rows:
                        self.part_ends.append(0)
                        self.part_rows.append(0)
                        in_part = 0
                    in_part += len(chosen.transcript)
                    self.part_ends[-1] = index + 1
                    self.part_rows[-1] += (
                        selection.choice.count(chosen.positions) * sampling.samples
                    )
                    self._count(chosen.transcript, selection.tokenizer)
        checksum.update(repr(self.part_ends).encode())
        self.checksum = checksum.hexdigest()[:12]
        if not self.documents:
            raise InputError(
                f"there is nothing to explain. {'. '.join(self.omissions.sentences())}"
            )
        if absent := [column for column, kinds in self._kinds.items() if not kinds]:
            raise InputError(f"--keep {absent[0]}: no document has that column.")

    def kept_columns(self, documents: Sequence[Document]) -> dict[str, pa.Array]:
        """A column has one type in every part, and it is text where the corpus mixes types."""
        columns = {}
        for name, kinds in self._kinds.items():
            values = [_without_nan(document.kept.get(name)) for document in documents]
            if (known := kinds - {type(None)}) == {bool}:
                columns[name] = pa.array(values, pa.bool_())
            elif known == {int}:
                columns[name] = pa.array(values, pa.int64())
            elif known and known <= {int, float}:
                columns[name] = pa.array(
                    [v if v is None else float(v) for v in values], pa.float64()
                )
            else:
                columns[name] = pa.array(list(map(_as_text, values)), pa.string())
        return columns

    def _note(self, reason: str, name: str) -> None:
        self.omissions.add(reason, name)
        self.omitted.append((reason, name))

    def _count(self, transcript: Transcript, tokenizer: Tokenizer) -> None:
        document = transcript.document
        self.documents += 1
        self.tokens_read += len(transcript)
        self.tokens_unread += transcript.unread
        for kind in unwritten(tokenizer, document.chat) if document.chat else ():
            self._note(left_out_by_template(kind), document.id)
        for name, value in document.kept.items():
            is_huge = isinstance(value, int) and abs(value) >= 2**63
            self._kinds[name].add(str if is_huge else type(_without_nan(value)))


def _without_nan(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value


def _as_text(value: Any) -> str | None:
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)
