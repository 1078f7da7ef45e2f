"""What the figures mean, in plain sentences."""

import math
from collections.abc import Iterator, Mapping

from nla_megatron.data.report_file import Figure, Finding, Report

INVENTS_ABOVE = 0.25
CODE_KEEPS_BELOW = 0.5
_ROUNDING = 1e-6
"""Two texts that are the same may still differ by so much in FVE."""

type Figures = Mapping[str, Figure]


def findings_of(figures: Figures, earlier: Report | None) -> list[Finding]:
    """Return what is wrong with the pair."""
    sentences = {
        "ignores_vector": _ignores_vector(figures),
        "no_better_than_quote": _no_better_than_quote(figures),
        "invents": _invents(figures),
        "private_code": " ".join(_private_code(figures, earlier)),
    }
    return [Finding(code=code, sentence=text) for code, text in sentences.items() if text]


def summary_of(figures: Figures, differences: Figures) -> list[str]:
    """Return what else the figures show."""
    return list(_strengths(figures)) + list(_changes(figures, differences))


def is_above_zero(figure: Figure | None) -> bool:
    return figure is not None and figure.low > _ROUNDING


def _ignores_vector(figures: Figures) -> str:
    if is_above_zero(figures["fve_over_shuffled"]):
        return ""
    return (
        "The explanations say nothing measurable about their own vectors: FVE is "
        f"{figures['fve']}, and {figures['shuffled_fve']} when they are given to other vectors."
    )


def _no_better_than_quote(figures: Figures) -> str:
    if (gap := figures.get("fve_over_quote")) is None or is_above_zero(gap):
        return ""
    return (
        "The explanations do no better than a plain quote of the text's end, of the same length: "
        f"FVE is {figures['fve']}, and {figures['quote_fve']} for the quote."
    )


def _invents(figures: Figures) -> str:
    if (share := figures.get("unsupported")) is None or share.low <= INVENTS_ABOVE:
        return ""
    where = (
        "the text, nor in what the subject writes next" if "predicted" in figures else "the text"
    )
    return (
        f"The explanations invent details: {share.percent} of their names, numbers and quotations "
        f"are not in {where}."
    )


def _private_code(figures: Figures, earlier: Report | None) -> Iterator[str]:
    def is_lost(name: str) -> bool:
        return name in figures and figures[name].high < CODE_KEEPS_BELOW

    if is_lost("paraphrase_kept"):
        yield (
            "The pair may share a private code: a paraphrase keeps only "
            f"{figures['paraphrase_kept'].percent} of the FVE."
        )
    # A reconstructor that is merely weak does not read its own verbalizer any better.
    could_read = earlier is not None and is_above_zero(earlier.figures.get("fve_over_shuffled"))
    gained = is_above_zero(figures.get("verbalizer_gain"))
    if is_lost("earlier_reconstructor_kept") and could_read and not gained:
        yield (
            "The pair may have made up a private code: the earlier reconstructor gets an FVE of "
            f"{figures['earlier_reconstructor_fve']} from these explanations, and this one "
            f"{figures['fve']}."
        )


def _strengths(figures: Figures) -> Iterator[str]:
    if reads_vector := not _ignores_vector(figures):
        yield (
            f"The explanations depend on their vectors: FVE is {figures['fve']}, and "
            f"{figures['shuffled_fve']} when they are given to other vectors."
        )
    if reads_vector and is_above_zero(figures.get("fve_over_quote")):
        yield (
            f"They beat a quote of the same length, whose FVE is {figures['quote_fve']}. This "
            "proves less than the opposite would: a reconstructor that never saw quotes may read "
            "them badly."
        )
    if gap := figures.get("fve_over_wrong_layer"):
        effect = "falls to" if is_above_zero(gap) else "is not measurably lower:"
        yield f"When the pair is told the wrong block, FVE {effect} {figures['wrong_layer_fve']}."
    if share := figures.get("kl_recovered"):
        effect = f"undoes {share.percent} of the damage that the mean vector does"
        effect = effect if share.value > 0 else "does more damage than the mean vector does"
        yield f"In place of the true vector, a reconstruction {effect} to the subject's prediction."
    if (share := figures.get("unsupported")) and not _invents(figures):
        yield f"{share.percent} of the names, numbers and quotations are not in the text."
    if (share := figures["malformed"]).value:
        yield f"{share.percent} of the explanations are empty or were cut off."


def _changes(figures: Figures, differences: Figures) -> Iterator[str]:
    def moved(change: Figure) -> str:
        if change.low <= _ROUNDING and change.high >= -_ROUNDING:
            return f"does not measurably change FVE: {change}"
        # Enough places to show that the interval leaves 0 out.
        places = max(2, -math.floor(math.log10(min(abs(change.low), abs(change.high)))))
        return f"{'raises' if change.value > 0 else 'lowers'} FVE: {change.to_places(places)}"

    if "fve" in differences:
        yield f"Beside the earlier pair, this one {moved(differences['fve'])}."
    for half in ("verbalizer", "reconstructor"):
        if gain := figures.get(f"{half}_gain"):
            yield f"The new {half} by itself {moved(gain)}."
