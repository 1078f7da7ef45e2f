"""A text as one HTML file, in which each token is shaded by its score and shows its explanation."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from nla_megatron.data.atomic import atomic_file
from nla_megatron.workflows.results import FORMAT_VERSION, Record


def write_page(records: Sequence[Record], caption: str, path: Path) -> None:
    """`records` hold `token` and `explanation`, and `cosine` and `mse` if they were scored."""
    cosines = sorted(record["cosine"] for record in records if "cosine" in record)
    # A text's first token scores far below the rest, and would leave them all one shade.
    low, high = (cosines[len(cosines) // 10], cosines[-1]) if cosines else (0, 0)

    def shade(cosine: float) -> float:
        return max(cosine - low, 0) / (high - low) if high > low else 1

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    page = template.render(
        records=records,
        caption=caption,
        scored=bool(cosines),
        low=low,
        high=high,
        shade=shade,
        version=FORMAT_VERSION,
    )
    with atomic_file(path) as scratch:
        scratch.write_text(page, "utf-8", errors="replace")
