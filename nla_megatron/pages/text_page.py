"""A text whose tokens are shaded by their scores and show their explanations.

It is one HTML file here. `explore` draws the same cells, with the same shades and style sheet.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import regex  # type: ignore[import-untyped]

from nla_megatron.data.atomic import atomic_file
from nla_megatron.pages.templates import is_number, render
from nla_megatron.results.records import FORMAT_VERSION, Record, in_words

MEANINGS = {
    "colour": "The stronger a token's colour, the better its explanation tells its vector from the "
    "others': that is its cosine, less its shuffled cosine.",
    "cosine": "The reconstructor turns an explanation back into a vector. This is how nearly that "
    "points the way of the true one, where 1 is exactly.",
    "shuffled_cosine": "The same, with the other tokens' explanations. It is what chance gives.",
    "mse": "The mean squared error of those reconstructions. Lower is better.",
    "fve": "The fraction of variance explained: how much of what sets these vectors apart their "
    "explanations recover. 1 is all, and 0 is no better than their average.",
    "shuffled_fve": "The same by chance.",
}
"""What a newcomer needs to read the colours and the figures."""

_CONTEXT_CHARACTERS = 70
_VISIBLE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥"})


@dataclass(frozen=True)
class Cell:
    """What can be pointed at: a token, with any others that take no room of their own."""

    text: str
    indices: list[int]
    names: list[str]
    """What to call each of those records."""


def cells_of(records: Sequence[Record]) -> list[Cell]:
    texts = list(map(_text_of, records))
    offsets = [0, *accumulate(map(len, texts))]
    # A reader's "character", such as a family emoji or a flag, may be several of Unicode's.
    glyphs = {glyph.start() for glyph in regex.finditer(r"\X", "".join(texts))}
    groups: list[list[int]] = []
    start = 0
    for end, text in enumerate(texts, 1):
        if not text and end < len(texts):  # the start of a character, which a later token holds
            continue
        starts_no_glyph = glyphs.isdisjoint(range(offsets[start], offsets[end]))
        takes_no_room = _has_no_width(text) or (starts_no_glyph and "\n" not in text)
        if groups and takes_no_room and not texts[start - 1].endswith("\n"):
            groups[-1] += range(start, end)
        else:
            groups.append(list(range(start, end)))
        start = end

    def cell(indices: list[int]) -> Cell:
        whole = "".join(texts[index] for index in indices)
        return Cell(whole, indices, [_name_of(texts[index], whole) for index in indices])

    return list(map(cell, groups))


def shades_of(records: Sequence[Record]) -> tuple[list[float | None], float | None]:
    """Return each record's gain over chance as a share of the best, and that. None if unscored."""

    def gain(record: Record) -> float | None:
        # A lone token has no others to shuffle with, and a raw cosine can be high by chance.
        if not (is_number(record.get("cosine")) and is_number(record.get("shuffled_cosine"))):
            return None
        return max(record["cosine"] - record["shuffled_cosine"], 0)

    gains = list(map(gain, records))
    best = max((gain for gain in gains if gain is not None), default=None)
    return [gain and gain / (best or 1) for gain in gains], best


def render_page(
    records: Sequence[Record], summary: Record, marks: Mapping[int, Record] | None = None
) -> str:
    """`records` and `summary` are those of `explain --text`, or of a view in `explore`.

    A view also has `marks` of what to believe, by the index of the record.
    """
    shades, best = shades_of(records)
    return render(
        "text_page.html",
        records=records,
        cells=cells_of(records),
        shades=shades,
        best=best,
        marks=marks or {},
        summary=summary,
        figures=in_words(summary),
        meanings=MEANINGS,
        version=FORMAT_VERSION,
    )


def write_page(records: Sequence[Record], summary: Record, path: Path) -> None:
    page = render_page(records, summary)
    with atomic_file(path) as scratch:
        scratch.write_text(page, "utf-8", errors="replace")


def end_of(text: str, characters: int) -> str:
    """Return a text's last words, on one line."""
    line = " ".join(text.split())
    return line if len(line) <= characters else f"…{line[-characters:]}"


def _text_of(record: Record) -> str:
    """A row of a data file has no token, so it gets a line: the end of what the model had read."""
    if "token" in record:
        return record["token"]
    if "sign" in record:  # a direction, an activation, or their sum
        start = "" if record.get("added_to") is None else f"row {record['added_to']} "
        change = f"{'−' if record['sign'] < 0 else '+'} {record.get('name')}" * bool(record["sign"])
        return f"{start}{change}\n"
    context = end_of(record.get("detokenized_text_truncated", ""), _CONTEXT_CHARACTERS)
    return f"{context or record['row']}\n"


def _name_of(text: str, whole: str) -> str:
    if _has_no_width(text):
        return f"part of {whole.strip()}"
    return text.strip() or text.translate(_VISIBLE)


def _has_no_width(text: str) -> bool:
    return all(c == "\r" or unicodedata.category(c) in ("Mn", "Me", "Cf") for c in text)
