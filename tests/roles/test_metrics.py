from itertools import permutations

import numpy as np
import pytest
import torch

from nla_megatron.results.records import figures_of
from nla_megatron.roles.metrics import Tally, Variance


def scores_of(predictions, targets, norm, batch=2):
    tally = Tally(norm)
    for pair in zip(predictions.split(batch), targets.split(batch), strict=True):
        tally.add(*pair)
    return tally.scores()


def test_a_right_angle_costs_two_and_a_perfect_answer_nothing_whatever_its_length():
    targets = torch.tensor([[3.0, 0], [0, 5]])
    scores = scores_of(torch.tensor([[70.0, 0], [1, 0]]), targets, 2**0.5)
    assert scores.cosine.tolist() == pytest.approx([1, 0])
    assert scores.mse.tolist() == pytest.approx([0, 2])
    assert scores.fve == pytest.approx(1 - 1 / 0.5)


def test_answering_with_the_mean_explains_nothing():
    targets = torch.randn(7, 5, generator=torch.Generator().manual_seed(0)) + 3
    summary = figures_of(scores_of(targets.mean(0).expand(7, 5), targets, None))
    assert (summary["fve"], summary["shuffled_fve"]) == pytest.approx((0, 0), abs=1e-6)


def test_the_shuffled_figure_is_the_mean_over_every_shuffle_that_moves_each_row():
    targets, noise = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    predictions = targets + 0.3 * noise + 0.2
    shuffles = [list(p) for p in permutations(range(5)) if all(i != j for i, j in enumerate(p))]
    each = [scores_of(predictions[shuffle], targets, 2.0).fve for shuffle in shuffles]
    assert scores_of(predictions, targets, 2.0).shuffled_fve == pytest.approx(np.mean(each))
    cosine = np.mean([scores_of(predictions[s], targets, None).cosine.mean() for s in shuffles])
    assert scores_of(predictions, targets, None).shuffled_cosine == pytest.approx(cosine, abs=1e-6)


@pytest.mark.parametrize("rows", [1, 7])
def test_targets_that_do_not_vary_have_no_fve(rows):
    targets = torch.tensor([[0.1, 0.7, 0.3]]).expand(rows, 3)
    summary = figures_of(scores_of(torch.ones(rows, 3), targets, 3**0.5, batch=3))
    assert summary["fve"] is summary["shuffled_fve"] is None


def test_a_large_mean_does_not_swamp_the_variance():
    values = torch.randn(100, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    variance = Variance()
    for batch in (values + 1e5).split(7):
        variance.add(batch)
    assert variance.value == pytest.approx(values.numpy().var(0).mean(), rel=1e-9)
