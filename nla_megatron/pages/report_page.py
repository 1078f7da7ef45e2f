"""`evaluate`'s report as one HTML file, with no script and nothing to download."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nla_megatron.data.report_file import FORMAT_VERSION, Figure, Report
from nla_megatron.pages.report_text import NO_FINDINGS, READINGS
from nla_megatron.pages.templates import render

_TEXT_CHARACTERS = 500

type Record = Mapping[str, Any]


@dataclass(frozen=True)
class Examples:
    """Rows of rows.parquet."""

    best: Sequence[Record]
    worst: Sequence[Record]
    inventive: Sequence[Record]
    variance: float


@dataclass(frozen=True)
class Plot:
    title: str
    meaning: str
    labels: Mapping[str, str]
    """By figure. The first is the pair's own, and the others stand beside it."""
    scale: tuple[float, float] = (0, 1)


def _beside_floors(name: str, **more: str) -> dict[str, str]:
    return {prefix + name: label for prefix, label in READINGS.items()} | more


PLOTS = (
    Plot(
        "Fraction of variance explained (FVE)",
        "How much of the vectors the reconstructor recovers from each kind of text. 1 is all of "
        "it, and 0 is no better than guessing the mean.",
        _beside_floors(
            "fve", shuffled_fve="Another row's explanation", wrong_layer_fve="Told the wrong block"
        ),
    ),
    Plot(
        "KL recovered",
        "The reconstruction takes the true vector's place in the subject. At 1 the subject "
        "predicts its next token as before, and at 0 as badly as with the mean vector.",
        _beside_floors("kl_recovered"),
    ),
    Plot(
        "Retrieval",
        "How often the true vector is the nearest to the reconstruction, among up to 1,000 rows.",
        _beside_floors("retrieval", chance_retrieval="Chance"),
    ),
    Plot(
        "Retrieval within the document",
        "The same among the vectors of its own document, where knowing the topic does not help.",
        _beside_floors("retrieval_in_document", chance_retrieval_in_document="Chance"),
    ),
    Plot(
        "Centred cosine",
        "The cosine with the true vector, once what all vectors share is taken from both.",
        _beside_floors("centred_cosine"),
    ),
    Plot(
        "Unsupported details",
        "The share of names, numbers and quotations that the text lacks. Those that the subject "
        "writes next are predictions, and are counted apart.",
        {
            "unsupported": "All details",
            "unsupported_names": "Names",
            "unsupported_numbers": "Numbers",
            "unsupported_quotations": "Quotations",
            "predicted": "Predictions",
        },
    ),
    Plot(
        "Copying",
        "The share of an explanation's words that lie in runs of three that a text also has.",
        {"copied": "From its own text", "shuffled_copied": "From another row's text"},
    ),
    Plot(
        "Agreement and form",
        "Agreement is the share of words that two samples for one vector have in common, less "
        "that of samples for different vectors. Malformed explanations are empty or cut off.",
        {"agreement": "Agreement", "malformed": "Malformed"},
    ),
    Plot(
        "Edits",
        "FVE after an edit. An explanation that has no such sentence stays as it is.",
        {"fve": "No edit", "reordered_fve": "Sentences shuffled"}
        | {f"without_sentence_{n}_fve": f"Without sentence {n}" for n in range(1, 9)},
    ),
    Plot(
        "Each verbalizer under each reconstructor",
        "FVE, to show which half changed since the earlier report.",
        {
            "earlier_fve": "The earlier pair",
            "earlier_reconstructor_fve": "New verbalizer only",
            "earlier_verbalizer_fve": "New reconstructor only",
            "fve": "The new pair",
        },
    ),
    Plot(
        "Rewritten by the judge",
        "The share of FVE that survives. Meaning survives other words. A private code does not.",
        {"paraphrase_kept": "Paraphrased", "french_kept": "In French"},
    ),
    Plot(
        "Claims",
        "The judge split explanations into claims, set predictions aside, and checked the rest "
        "against the text. These verdicts are model-labelled.",
        {f"claims_{v}": v.capitalize() for v in ("supported", "unsupported", "contradicted")},
    ),
    Plot(
        "What comes next",
        "How often the judge picks the true continuation among others from the same document.",
        {
            "next_choice": "From the explanation",
            "token_next_choice": "From the token alone",
            "chance_next_choice": "Chance",
        },
    ),
    Plot(
        "Writing",
        "The judge's scores from 1 to 10, which are model-labelled. Less repetition is better.",
        {name: name.capitalize() for name in ("coherence", "specificity", "repetition")},
        scale=(1, 10),
    ),
)


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, figures: Sequence[Figure], scale: tuple[float, float]) -> "Axis":
        low, high = min(f.low for f in figures), max(f.high for f in figures)
        return cls(min(scale[0], math.floor(low * 4) / 4), max(scale[1], math.ceil(high * 4) / 4))

    def at(self, value: float) -> float:
        """Return a value's place along the axis, in percent."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def render_report(report: Report, examples: Examples) -> str:
    figures, plots = report.figures, []
    for plot in PLOTS:
        if next(iter(plot.labels)) in figures:
            shown = {name: label for name, label in plot.labels.items() if name in figures}
            plots.append((plot, shown, Axis.around([figures[n] for n in shown], plot.scale)))
    return render(
        "report_page.html",
        report=report,
        plots=plots,
        curve_axis=Axis.around([*report.fve_by_tokens.values()], (0, 1)),
        examples=examples,
        marked=_marked,
        end_of=_end_of,
        no_findings=NO_FINDINGS,
        version=FORMAT_VERSION,
    )


def _marked(record: Record) -> Iterator[tuple[str, bool]]:
    """Yield an explanation's pieces, and whether each is a detail that the text lacks."""
    lacking = {d["text"] for d in record["details"] or () if d["verdict"] == "unsupported"}
    pattern = "|".join(map(re.escape, sorted(lacking, key=len, reverse=True))) or "(?!)"
    for index, piece in enumerate(re.split(f"({pattern})", record["explanation"])):
        yield piece, index % 2 == 1


def _end_of(record: Record) -> str:
    """Return the last of the text before the vector's token."""
    text = record["text"].removesuffix(record["token"])
    return text if len(text) <= _TEXT_CHARACTERS else f"…{text[-_TEXT_CHARACTERS:]}"
