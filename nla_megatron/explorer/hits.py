"""A search's hits, as the page lists them."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

from nla_megatron.explorer.protocol import Checked, Count
from nla_megatron.results.records import Record

HITS_LISTED = 8


class Hit(Checked):
    """A line of `search --hits`."""

    doc_id: str
    group: str
    position: Count
    token: str
    explanation: str
    quote: str


def transcripts_of(hits: Iterable[Record]) -> list[Record]:
    return [
        {"doc_id": name, "about": group, **tokens_of(rows)}
        for (name, group), rows in groupby(hits, itemgetter("doc_id", "group"))
    ]


def tokens_of(hits: Iterable[Record]) -> dict[str, Any]:
    """Return a transcript's first tokens that are hits, each with one explanation that says so."""
    firsts = [next(rows) for _, rows in groupby(hits, itemgetter("position"))]
    names = ("position", "token", "explanation", "quote")
    shown = [{name: hit[name] for name in names} for hit in firsts[:HITS_LISTED]]
    return {"hits": shown, "more_hits": len(firsts) - len(shown)}
