"""`evaluate`'s report as the terminal shows it: the findings, and a short table."""

import textwrap

from nla_megatron.data.report_file import Report

READINGS = {
    "": "The explanation",
    "token_": "The token alone",
    "quote_": "A quote, as long",
    "text_": "The whole text",
}
_MEASURES = {"fve": "FVE", "kl_recovered": "KL recovered", "retrieval": "Retrieval"}
_OTHERS = ("shuffled_fve", "copied", "unsupported", "agreement", "length", "malformed")
NO_FINDINGS = "None of the checks that ran found a fault."


def report_in_words(report: Report) -> str:
    figures = report.figures
    findings = [f"{finding.code}: {finding.sentence}" for finding in report.findings]
    measures = [name for name in _MEASURES if name in figures]
    table = [["The reconstructor reads", *(_MEASURES[name] for name in measures)]]
    table += [
        [label, *(str(figures.get(prefix + name, "")) for name in measures)]
        for prefix, label in READINGS.items()
        if f"{prefix}fve" in figures
    ]
    sections = [
        _listed(findings or [NO_FINDINGS]),
        _listed(report.summary),
        _aligned(table),
        _aligned([[name, str(figures[name])] for name in _OTHERS if name in figures]),
        _listed(report.left_out),
    ]
    return "\n\n".join(filter(None, sections))


def _listed(sentences: list[str]) -> str:
    wrapper = textwrap.TextWrapper(100, "- ", "  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, sentences))


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
