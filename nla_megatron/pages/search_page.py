"""A search's rates, and some of its hits in their transcripts, as one HTML file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nla_megatron.data.atomic import atomic_file
from nla_megatron.pages.templates import render
from nla_megatron.results.records import FORMAT_VERSION, Record

_BEFORE, _AFTER, _LONGEST = 240, 60, 50_000
"""In characters: what is shown on each side of a hit, and the most of a whole transcript."""


@dataclass(frozen=True, kw_only=True)
class Example:
    """A document with a hit."""

    name: str
    group: str
    is_unspoken: bool
    text: str
    hit_tokens: int
    tokens: Sequence[Sequence[Record]]
    """For each of its first hits, the rows of the samples that made it one."""

    def around(self, row: Record) -> tuple[str, str, str]:
        """Return the text before a row's token, the token, and the text after it."""
        start, end = _span(row)
        before = "…" * (start > _BEFORE) + self.text[max(start - _BEFORE, 0) : start]
        after = self.text[end : end + _AFTER] + "…" * (end + _AFTER < len(self.text))
        return before, row["token"], after

    def runs(self) -> Iterator[tuple[str, str]]:
        """Cut the text into pairs: what lies before a hit, and that hit."""
        text, done = self.text[:_LONGEST], 0
        for start, end in (_span(samples[0]) for samples in self.tokens):
            yield text[done:start], text[start:end]
            done = end
        more = len(self.text) - len(text)
        yield text[done:] + (f"… and {more:,} more characters" if more else ""), ""


def write_search_page(
    result: Record, examples: Sequence[Example], scan: Record, path: Path
) -> None:
    """`result` is `search`'s line of JSON, and `scan` the scan's summary."""
    page = render(
        "search_page.html", result=result, examples=examples, scan=scan, version=FORMAT_VERSION
    )
    with atomic_file(path) as scratch:
        scratch.write_text(page, "utf-8", errors="replace")


def _span(row: Record) -> tuple[int, int]:
    return max(row["text_end"] - len(row["token"]), 0), row["text_end"]
