"""A text as one HTML file, in which each token is shaded by its score and shows its explanation."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from nla_megatron.data.atomic import atomic_file
from nla_megatron.workflows.results import FORMAT_VERSION, Record, in_words


def write_page(records: Sequence[Record], summary: Record, path: Path) -> None:
    """`records` and `summary` are those of `explain --text`, with or without scores."""

    def gain(record: Record) -> float:
        # A text of one token has no others to shuffle with.
        chance = record["shuffled_cosine"] if len(records) > 1 else 0
        return max(record["cosine"] - chance, 0)

    scored = "cosine" in summary
    best = max(map(gain, records)) if scored else 0
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    page = template.render(
        records=records,
        summary=summary,
        figures=in_words(summary),
        scored=scored,
        best=best,
        shade=lambda record: gain(record) / (best or 1),
        version=FORMAT_VERSION,
    )
    with atomic_file(path) as scratch:
        scratch.write_text(page, "utf-8", errors="replace")
