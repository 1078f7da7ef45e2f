"""The definition of every figure, from the columns of the table of rows."""

import re

import numpy as np

from nla_megatron.evaluation.intervals import Difference, Ratio, mean
from nla_megatron.evaluation.judge import REWRITES, VERDICTS, WRITING
from nla_megatron.evaluation.reconstructing import READINGS, WRONG_LAYER
from nla_megatron.evaluation.row_table import KINDS, RowTable


def figures_of(table: RowTable) -> dict[str, Ratio]:
    """A figure whose columns the table lacks has no rows, and so gets no estimate."""
    return _closeness(table) | _wording(table) | _judged(table)


def gaps_of(figures: dict[str, Ratio]) -> dict[str, Difference]:
    floors = ("shuffled", "quote", "wrong_layer")
    return {f"fve_over_{floor}": figures["fve"] - figures[f"{floor}_fve"] for floor in floors}


def curve_of(table: RowTable) -> dict[int, Ratio]:
    """Return the FVE of the explanations' first tokens, by their number."""
    cuts = sorted(map(int, re.findall(r"first_(\d+)_tokens_mse", " ".join(table.names))))
    return {cut: fve(table, f"first_{cut}_tokens_") for cut in cuts}


def crossed(table: RowTable, earlier: RowTable) -> dict[str, Ratio]:
    """Return the FVE of the earlier pair, and of each of its halves beside this pair's other."""
    explained = earlier["spread"] - table["earlier_reconstructor_mse"]
    return {
        "earlier_fve": fve(earlier),
        "earlier_verbalizer_fve": fve(table, "earlier_verbalizer_"),
        "earlier_reconstructor_fve": Ratio(explained, earlier["spread"]),
        # Each reconstructor has its own scale, so each FVE is a share of its own variance.
        "earlier_reconstructor_kept": Ratio(
            explained / np.nanmean(earlier["spread"]), fve(table).top / np.nanmean(table["spread"])
        ),
    }


def gains_of(cells: dict[str, Ratio]) -> dict[str, Difference]:
    """Return what each new half adds to the earlier pair, by itself."""
    return {
        "verbalizer_gain": cells["earlier_reconstructor_fve"] - cells["earlier_fve"],
        "reconstructor_gain": cells["earlier_verbalizer_fve"] - cells["earlier_fve"],
    }


def fve(table: RowTable, prefix: str = "") -> Ratio:
    return Ratio(table["spread"] - table[f"{prefix}mse"], table["spread"])


def unsupported(table: RowTable) -> Ratio:
    counts = (np.sum([table[f"{p}{kind}s"] for kind in KINDS], 0) for p in ("unsupported_", ""))
    return Ratio(*counts)


def _closeness(table: RowTable) -> dict[str, Ratio]:
    edits = re.findall(r"(without_sentence_\d+_)mse", " ".join(table.names))
    prefixes = (*READINGS, "shuffled_", WRONG_LAYER, "reordered_", *sorted(edits))
    figures = {f"{prefix}fve": fve(table, prefix) for prefix in prefixes}
    for prefix in READINGS:
        recovered = table["mean_kl"] - table[f"{prefix}kl"]
        figures[f"{prefix}kl_recovered"] = Ratio(recovered, table["mean_kl"])
        figures[f"{prefix}centred_cosine"] = mean(table[f"{prefix}centred_cosine"])
    for name in ("retrieval", "retrieval_in_document"):
        figures |= {prefix + name: mean(table[prefix + name]) for prefix in (*READINGS, "chance_")}
    return figures


def _wording(table: RowTable) -> dict[str, Ratio]:
    return {
        "copied": Ratio(table["copied_words"], table["words"]),
        "shuffled_copied": Ratio(table["shuffled_copied_words"], table["words"]),
        "unsupported": unsupported(table),
        **{f"unsupported_{k}s": Ratio(table[f"unsupported_{k}s"], table[f"{k}s"]) for k in KINDS},
        # Only the subject can tell a prediction from an invention.
        "predicted": Ratio(
            table["predicted_details"] if "kl" in table.names else table["kl"],
            unsupported(table).bottom,
        ),
        "agreement": mean(table["overlap"] - table["shuffled_overlap"]),
        "length": mean(table["length"]),
        "malformed": mean(table["malformed"]),
    }


def _judged(table: RowTable) -> dict[str, Ratio]:
    claims = {f"claims_{verdict}": table[f"claims_{verdict}"] for verdict in VERDICTS}
    scores = (*WRITING, "next_choice", "token_next_choice", "chance_next_choice")
    figures = {name: Ratio(count, np.sum([*claims.values()], 0)) for name, count in claims.items()}
    for name in REWRITES:
        rewritten = figures[f"{name}_fve"] = fve(table, f"{name}_")
        figures[f"{name}_kept"] = Ratio(rewritten.top, fve(table).top)
    return figures | {name: mean(table[name]) for name in scores}
