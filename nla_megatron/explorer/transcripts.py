"""A finished scan as a list of transcripts, and each of them as a view."""

from collections.abc import Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import pyarrow.compute as pc

from nla_megatron.auditing.detectors import Pattern
from nla_megatron.auditing.scan_folder import FinishedScan
from nla_megatron.auditing.tally import Hits, documents_by_group
from nla_megatron.errors import InputError
from nla_megatron.explorer.hits import tokens_of
from nla_megatron.explorer.protocol import ListTranscripts, OpenTranscript, Source
from nla_megatron.explorer.subject import Subject
from nla_megatron.explorer.views import view_of
from nla_megatron.explorer.worker import Events
from nla_megatron.pages.text_page import end_of
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.results.records import Record, with_samples_folded

LISTED, EXCERPT_CHARACTERS = 50, 120
"""Transcripts in one reply, and how much of the end of each is quoted."""

SCAN = "scan"
"""Stands for a model's id. The first scans knew their models only by names and settings."""

_VERBALIZER_SETTINGS = ("mode", "inject_layer", "injection_scale", "prompt", "precision")


class Transcripts:
    def __init__(self, scan: FinishedScan, subject: Subject) -> None:
        self._scan, self._subject = scan, subject
        self._documents = documents_by_group(scan, None)
        self.description = {"name": str(scan.folder), "documents": len(self._documents)}

        makers = scan.summary.get("makers") or _named_in(scan.summary, subject)
        self._is_own = makers["vectors"]["id"] == subject.identity
        self._origin = subject.settings if self._is_own else makers["vectors"]
        self._makers = {(writer := makers["verbalizer"].get("id", SCAN)): makers["verbalizer"]}
        self._made = {"subject": self._origin["id"], "verbalizer": writer, "by_scan": True} | {
            name: scan.summary["settings"][name] for name in ("temperature", "max_new_tokens")
        }

    def listing(self, body: ListTranscripts) -> Events:
        """Give the next transcripts, or with a pattern, the next in which `search` finds a hit."""
        hits = Hits(self._scan, Pattern(body.regex), 1) if body.regex else None
        found: list[Record] = []
        for part in self._documents["part"][self._documents.index >= body.start].unique():
            found += islice(self._listed(part, body.start, hits), LISTED + 1 - len(found))
            if len(found) > LISTED:
                break
            yield None
        following = found[LISTED]["doc_index"] if len(found) > LISTED else None
        yield {"transcripts": found[:LISTED], "next": following}

    def open(self, body: OpenTranscript) -> Events:
        text, rows = self._find(body)
        subject = self._subject
        # Only a chat's tokens have roles, and its template has written the BOS already.
        whole = Tokens.of(subject.model.tokenizer, text, special=rows[0]["role"] is None)
        names, tokens = whole.names(subject.model.tokenizer), whole.start(subject.limit)
        if not {(row["position"], row["token"]) for row in rows} <= set(enumerate(names)):
            raise InputError(
                f"{subject.model.name} does not cut this transcript into the scan's tokens. "
                "Name the scan's subject with --base-model."
            )
        if (body.position or 0) >= subject.limit:
            raise InputError(
                f"the hit is at token {body.position:,}, and the page reads {subject.limit:,}."
            )
        said = {row["position"]: self._results(row) for row in with_samples_folded(rows)}
        records = [
            {"row": row, "doc_id": body.doc_id, "n_raw_tokens": at + 1, "token": piece}
            | said.get(at, {})
            for row, (at, piece) in enumerate(tokens.pieces().items())
        ]
        typed, length = subject.input_of(tokens.text, None)
        source = Source(subject=subject.identity, ids=tokens.ids) if self._is_own else None
        origin = self._origin | {"data": body.doc_id}
        yield view_of(source, records, {"vectors": origin}, typed) | {
            "makers": self._makers,
            "prompt_length": min(length or len(tokens.ids), len(tokens.ids)),
            "tokens_left_out": len(whole.ids) - len(tokens.ids),
        }

    def _listed(self, part: int, start: int, hits: Hits | None) -> Iterator[Record]:
        by_document = groupby(hits.rows(part) if hits else (), itemgetter("doc_index"))
        tokens = {index: tokens_of(rows) for index, rows in by_document}
        kept = self._scan.summary["settings"]["keep"]
        for document in self._scan.documents(part).to_pylist():
            if (index := document["doc_index"]) >= start and (index in tokens or not hits):
                yield {
                    "doc_index": index,
                    "doc_id": document["doc_id"],
                    "about": ", ".join(f"{name}: {document[name]}" for name in kept),
                    "excerpt": end_of(document["text"], EXCERPT_CHARACTERS),
                    **tokens.get(index, tokens_of(())),
                }

    def _find(self, body: OpenTranscript) -> tuple[str, list[dict[str, Any]]]:
        """Ids may repeat, and a file of hits has no index, so its explanation settles which."""
        columns = ["doc_index", "position", "token", "role", "sample", "explanation", "status"]
        named = self._documents[self._documents["doc_id"] == body.doc_id]
        for index, part in named["part"].items():
            if body.doc_index in (None, index):
                is_its = pc.field("doc_index") == index
                rows = self._scan.explanations(part, columns).filter(is_its).to_pylist()
                said = {(row["position"], row["explanation"]) for row in rows}
                if body.explanation is None or (body.position, body.explanation) in said:
                    return self._scan.documents(part).filter(is_its)["text"][0].as_py(), rows
        what = "hit in" if len(named) else "transcript as"
        raise InputError(
            f"{self._scan.folder} has no such {what} {body.doc_id!r}. Is it from another scan?"
        )

    def _results(self, row: Record) -> dict[str, Any]:
        """The page scores them itself, with a reconstructor that it can name."""
        answer = {"explanation": row["explanation"], "status": row["status"], "made": self._made}
        samples = list(map(self._results, row.get("samples", ())))
        return answer | ({"samples": samples} if samples else {})


def _named_in(summary: Record, subject: Subject) -> dict[str, Any]:
    """Return the makers of a scan that recorded no ids."""
    names, settings = summary["models"], summary["settings"]
    model = " less ".join(names[role] for role in ("subject", "minus") if role in names)
    origin = {"model": model, "layer": settings["layer"]}
    is_own = origin.items() <= subject.settings.items()
    known = {
        name: settings[name] for name in _VERBALIZER_SETTINGS if settings.get(name) is not None
    }
    return {
        "vectors": origin | {"id": subject.identity if is_own else SCAN},
        "verbalizer": {"model": names["verbalizer"]} | known,
    }
