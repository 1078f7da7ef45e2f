"""Simulated studies, to see that a 95% interval holds the truth about 95 times in 100."""

import numpy as np
import pytest
import torch

from nla_megatron.data.report_file import Figure
from nla_megatron.evaluation import findings
from nla_megatron.evaluation.closeness import shuffled_errors
from nla_megatron.evaluation.intervals import MOST_GROUPS, Bootstrap, Ratio, mean
from nla_megatron.roles.metrics import Variance

STUDIES, EACH = 500, 5


def coverage(bootstrap, study, truth):
    draw = np.random.default_rng(1)
    figures = [bootstrap.estimate(study(draw)) for _ in range(STUDIES)]
    return np.mean([figure.low <= truth <= figure.high for figure in figures])


def alike_in_a_document(draw, documents, *shape):
    own = draw.normal(size=(documents * EACH, *shape))
    return draw.normal(size=(documents, *shape)).repeat(EACH, 0) + own / 2


def by_document(documents):
    return Bootstrap(np.arange(documents * EACH) // EACH)


@pytest.mark.parametrize("documents", [10, 30, 200])
def test_a_means_interval_covers_at_its_rate_and_one_from_resampled_rows_does_not(documents):
    def study(draw):
        return mean(alike_in_a_document(draw, documents))

    assert 0.92 < coverage(by_document(documents), study, 0) < 0.98
    assert coverage(Bootstrap(np.arange(documents * EACH)), study, 0) < 0.8


@pytest.mark.parametrize("documents", [20, 200])
def test_a_share_of_counts_is_covered(documents):
    def study(draw):
        details = draw.poisson(2, documents * EACH)
        invented = draw.binomial(details, draw.beta(3, 7, documents).repeat(EACH))
        return Ratio(invented.astype(float), details.astype(float))

    assert 0.92 < coverage(by_document(documents), study, 0.3) < 0.98


@pytest.mark.parametrize(("reads", "truth"), [(0, 0), (0.5, 1)])
def test_the_gap_over_shuffled_pairs_is_covered(reads, truth):
    """With `reads` of the vector in a reconstruction, the gap in FVE is twice that."""

    def study(draw):
        true, noise = (torch.tensor(alike_in_a_document(draw, 100, 8)) for _ in range(2))
        predicted, moments = reads * true + noise, (Variance(), Variance())
        moments[0].add(predicted)
        moments[1].add(true)
        spread, mse = ((true - x).square().mean(1).numpy() for x in (true.mean(0), predicted))
        shuffled = shuffled_errors(predicted, true, *moments)
        return Ratio(spread - mse, spread) - Ratio(spread - shuffled, spread)

    assert 0.92 < coverage(by_document(100), study, truth) < 0.98


def test_very_many_documents_give_the_interval_that_theory_does():
    values = np.random.default_rng(0).normal(size=5 * MOST_GROUPS)
    figure = Bootstrap(np.arange(len(values))).estimate(mean(values))
    assert figure.high - figure.low == pytest.approx(2 * 1.96 / len(values) ** 0.5, rel=0.1)


def test_too_few_documents_give_no_figure():
    values = np.where(np.arange(100) < 9 * EACH, 1, np.nan)
    assert by_document(20).estimate(mean(values)) is None
    values[-1] = 1
    assert by_document(20).estimate(mean(values)).rows == 9 * EACH + 1


def test_a_small_change_is_given_to_enough_places_to_see_it():
    change = Figure(value=-0.0021, low=-0.0034, high=-0.0008, rows=100)
    [sentence] = findings._changes({}, {"fve": change})
    assert sentence.endswith("lowers FVE: -0.0021 (-0.0034 to -0.0008).")
