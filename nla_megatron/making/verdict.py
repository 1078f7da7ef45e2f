"""The last lines of `make`: each layer's figures, and what is wrong with the pair."""

from collections.abc import Iterator, Mapping

from nla_megatron.data.report_file import Report

_FLOORS = {
    "shuffled_fve": "explanations of other vectors",
    "token_fve": "the vector's token alone",
    "quote_fve": "a quote of the text's end",
}
_FINDINGS = {"shuffled_fve": "ignores_vector", "quote_fve": "no_better_than_quote"}


def verdict(reports: Mapping[int, Report]) -> Iterator[str]:
    for layer, report in reports.items():
        names = {"fve": "FVE", "kl_recovered": "KL recovered"}
        shown = (
            f"{names[name]} {report.figures[name]}" for name in names if name in report.figures
        )
        yield f"block {layer}: {', '.join(shown)}"
        yield from (f"block {layer}: {found.code}: {found.sentence}" for found in report.findings)
    for layer, report in reports.items():
        if floors := [words for name, words in _FLOORS.items() if not _beats(report, name)]:
            listed = ", nor than ".join(floors)
            yield (
                f"warning: at block {layer}, the pair is no better than {listed}. More --minutes, "
                "in a new folder, may help."
            )


def _beats(report: Report, floor: str) -> bool:
    """`evaluate`'s own paired test where it has one, or else intervals that lie apart."""
    if floor in _FINDINGS:
        return all(found.code != _FINDINGS[floor] for found in report.findings)
    return floor not in report.figures or report.figures["fve"].low > report.figures[floor].high
