"""Each group's share of documents with a hit, its controls, and the differences between groups."""

from itertools import combinations
from typing import Any

import pandas as pd
from scipy.stats import fisher_exact
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

from nla_megatron.evaluation.intervals import CONFIDENCE

ALPHA = 1 - CONFIDENCE
MOST_PAIRED = 8
"""With more groups than this, each is compared with all of the rest."""

UNEVEN = 1.25
"""So many times as many tokens a document, in one group as in another, get a warning."""

type Groups = dict[str, dict[str, Any]]


def share(count: int, total: int) -> tuple[float, float, float]:
    """Return it with Wilson's interval, which holds at 0 and 1 too."""
    low, high = proportion_confint(count, total, ALPHA, method="wilson")
    return count / total, min(float(low), count / total), max(float(high), count / total)


def rates_of(documents: pd.DataFrame, samples: int) -> Groups:
    """`documents` has a `group`, and the columns of `Hits.by_document`."""
    groups = {}
    for name, members in documents.groupby("group"):
        size, sums = len(members), members.sum(numeric_only=True).astype(int).to_dict()
        rate, low, high = share(sums["hit"], size)
        unspoken = share(sums["unspoken"], size)
        others = sums["hit_rows"] * (samples - 1)
        groups[str(name)] = {
            "documents": size,
            "hits": sums["hit"],
            "rate": rate,
            "low": low,
            "high": high,
            **dict(zip(("unspoken_rate", "unspoken_low", "unspoken_high"), unspoken, strict=True)),
            "text_rate": sums["in_text"] / size,
            "tokens_per_document": sums["tokens"] / size,
            "explanation_rate": sums["hit_rows"] / (sums["tokens"] * samples),
            "agreement": sums["agreeing_pairs"] / others if others else None,
        }
    return groups


def differences_of(groups: Groups, tries: int = 1) -> list[dict[str, Any]]:
    """Give each Newcombe's interval, and Fisher's p, corrected for the number of differences.

    If the question was picked from `tries` by looking at these groups, both allow for that.
    """
    counts = {name: (group["hits"], group["documents"]) for name, group in groups.items()}
    if len(groups) <= MOST_PAIRED:
        pairs = [(a, b, *counts[a], *counts[b]) for a, b in combinations(counts, 2)]
    else:
        hits, size = map(sum, zip(*counts.values(), strict=True))
        pairs = [(name, "(the rest)", k, n, hits - k, size - n) for name, (k, n) in counts.items()]
    if not pairs:
        return []
    chances = [fisher_exact([[k, n - k], [j, m - j]]).pvalue for _, _, k, n, j, m in pairs]
    found = []
    for (a, b, k, n, j, m), p in zip(pairs, multipletests(chances, method="holm")[1], strict=True):
        low, high = confint_proportions_2indep(k, n, j, m, method="newcomb", alpha=ALPHA / tries)
        figures = {"difference": k / n - j / m, "low": low, "high": high, "p": min(p * tries, 1)}
        found.append({"first": a, "second": b} | {name: float(x) for name, x in figures.items()})
    return found


def cautions_of(documents: pd.DataFrame, groups: Groups) -> list[str]:
    """Say what could make the rates mislead."""
    cautions = []
    lengths = sorted(group["tokens_per_document"] for group in groups.values())
    if lengths[-1] > UNEVEN * lengths[0]:
        cautions.append(
            f"The groups have from {lengths[0]:,.1f} to {lengths[-1]:,.1f} explained tokens a "
            "document, and more tokens give more chances of a hit. Compare explanation_rate, or "
            "scan with --at random:N."
        )
    if repeats := int(documents.duplicated(["group", "doc_id"]).sum()):
        cautions.append(
            f"{repeats:,} document(s) have the id of another in their group. Each counts as "
            "independent, so if they are alike, the intervals are too narrow."
        )
    return cautions
