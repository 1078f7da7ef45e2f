"""From the rows' results to the three files of a report, and to the terminal."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nla_megatron.console import say
from nla_megatron.data.atomic import atomic_file
from nla_megatron.data.report_file import PAGE, REPORT, ROWS, Figure, ModelRecord, Report
from nla_megatron.evaluation import figures
from nla_megatron.evaluation.earlier import Earlier
from nla_megatron.evaluation.findings import findings_of, is_above_zero, summary_of
from nla_megatron.evaluation.held_out import HeldOut
from nla_megatron.evaluation.intervals import FEWEST_DOCUMENTS, Bootstrap, Difference, Ratio
from nla_megatron.evaluation.row_table import Columns, RowTable, write_rows
from nla_megatron.pages.report_page import Examples, render_report
from nla_megatron.pages.report_text import report_in_words

EXAMPLES = 5

_NEEDS = {
    "quote_fve": "have a text",
    "kl_recovered": "have a text that gives their vector",
    "retrieval_in_document": "have several vectors",
    "unsupported": "have a text, and an explanation with a name, a number or a quotation",
    "agreement": "have a row that could be set beside another document's",
    "paraphrase_fve": "got a paraphrase from the judge",
    "claims_supported": "got a list of claims from the judge",
    "coherence": "got a score from the judge",
    "next_choice": "have three or more vectors, some way apart, and got a choice from the judge",
}
_FROM = {"kl_recovered": "subject", "agreement": "verbalizer"} | dict.fromkeys(
    ("paraphrase_fve", "claims_supported", "coherence", "next_choice"), "judge"
)


@dataclass(frozen=True)
class Circumstances:
    held_out: HeldOut
    layer: int
    models: dict[str, ModelRecord]
    earlier: Earlier | None
    left_out: list[str]


def write_report(parts: Iterable[Columns], circumstances: Circumstances, output: Path) -> None:
    """report.json appears last, so the other two files are always those that it is about."""
    with (
        atomic_file(output / REPORT) as report_file,
        atomic_file(output / PAGE) as page_file,
        atomic_file(output / ROWS) as rows_file,
    ):
        write_rows(parts, rows_file)
        table = RowTable(rows_file)
        report = report_of(table, circumstances)
        page_file.write_text(render_report(report, _examples(table)), "utf-8", errors="replace")
        report_file.write_text(report.model_dump_json(indent=2) + "\n", "utf-8")
        (output / REPORT).unlink(missing_ok=True)
    print(report_in_words(report), flush=True)
    say(f"wrote the report. Open {output / PAGE} in a browser.")


def report_of(table: RowTable, circumstances: Circumstances) -> Report:
    held_out, earlier = circumstances.held_out, circumstances.earlier
    bootstrap = Bootstrap(held_out.documents)

    def estimates[Key](wanted: Mapping[Key, Ratio | Difference]) -> dict[Key, Figure]:
        return {key: figure for key in wanted if (figure := bootstrap.estimate(wanted[key]))}

    ratios = figures.figures_of(table)
    found, differences = estimates(ratios) | estimates(figures.gaps_of(ratios)), {}
    if earlier:
        cells, before = figures.crossed(table, earlier.table), figures.figures_of(earlier.table)
        found |= estimates(cells) | estimates(figures.gains_of(cells))
        shared = (name for name in ratios if name in before and not name.endswith("_kept"))
        differences = estimates({name: ratios[name] - before[name] for name in shared})
    if not is_above_zero(found["fve"]):  # a share of it would mean nothing
        found = {name: figure for name, figure in found.items() if not name.endswith("_kept")}
    return Report(
        findings=findings_of(found, earlier.report if earlier else None),
        summary=summary_of(found, differences),
        figures=found,
        fve_by_tokens=estimates(figures.curve_of(table)),
        differences=differences,
        left_out=[*circumstances.left_out, *_gaps(table, found, circumstances)],
        vectors=held_out.record(circumstances.layer),
        models=circumstances.models,
        against=str(earlier.folder) if earlier else None,
    )


def _gaps(table: RowTable, found: Mapping[str, Figure], given: Circumstances) -> Iterator[str]:
    """Yield what the report does not cover, and why."""
    held_out = given.held_out
    if outliers := int((~held_out.usual).sum()):
        yield (
            f"{outliers:,} outlier(s) are in no figure: first tokens, or vectors of unusual norm. "
            f"{ROWS} has their results."
        )
    if not held_out.has_documents:
        yield (
            "Rows without a doc_id count as a document each. If some share one, the intervals are "
            "too narrow."
        )
    if without := int((held_out.usual & ~held_out.has_text).sum()):
        yield (
            f"{without:,} row(s) have no text, so they are not in the floors, in KL recovered, or "
            "in the copied and unsupported shares."
        )
    unspliced = held_out.usual & held_out.has_text & np.isnan(table["kl"])
    if "subject" in given.models and unspliced.any():
        yield (
            f"{unspliced.sum():,} row(s) are not in KL recovered, because their text gives another "
            "vector. A text may not tokenize as it first did, so new files store the token ids."
        )
    if "verbalizer" not in given.models:
        yield "Agreement between samples is left out, because it needs --verbalizer."
    if "judge" not in given.models:
        yield "Paraphrases, claims, writing and what comes next are left out: they need --judge."
    for name, need in _NEEDS.items():
        if name not in found and _FROM.get(name, "reconstructor") in given.models:
            yield f"{name} is left out, because fewer than {FEWEST_DOCUMENTS} documents {need}."


def _examples(table: RowTable) -> Examples:
    def top(values: np.ndarray) -> list[dict]:
        order = np.argsort(-values, kind="stable")[:EXAMPLES]  # NaN sorts last
        return table.records([int(row) for row in order if not np.isnan(values[row])])

    invented = figures.unsupported(table).top
    return Examples(
        best=top(-table["mse"]),
        worst=top(table["mse"]),
        inventive=top(np.where(invented > 0, invented, np.nan)),
        variance=float(np.nanmean(table["spread"])),
    )
