"""Generators, the engine's entry, log-probabilities and bad arguments."""

import numpy as np
import pytest
import torch

from nla_megatron.sampling import (
    api,
    processed_log_probs,
    sample,
    sample_requests,
    top_p_sampling_from_probs,
)
from tests.sampling import oracle


def test_a_generator_state_fixes_the_tokens_and_then_moves_on(backend):
    logits = torch.zeros(3, 200, device=backend.device)
    generator = backend.generator(2**63 + 5)
    first, second = sample(logits, generator=generator), sample(logits, generator=generator)
    assert torch.equal(first, sample(logits, generator=backend.generator(2**63 + 5)))
    assert not torch.equal(first, second)


def test_each_draw_takes_its_own_row_and_its_requests_parameters(backend):
    logits = torch.tensor([[0.0, 1, 0.9], [1, 0.9, 0], [0.9, 0, 1]], device=backend.device)
    out = torch.full((24, 2), -1, device=backend.device)
    tokens = sample_requests(
        logits,
        temperature=torch.tensor([1.0, 0, 1, 1]),
        top_k=torch.tensor([2, 0, 1, 0], dtype=torch.int32),
        top_p=torch.tensor([0, 0, 0, 0.1]),
        rows=torch.tensor([2, 0, 1] + [2] * 21, dtype=torch.int32),
        requests=torch.tensor([1, 2, 3] + [0] * 21),
        out=out[:, 0],
    )
    assert tokens.data_ptr() == out.data_ptr()
    assert out[:3, 0].tolist() == [2, 1, 0]
    assert set(out[3:, 0].tolist()) == {0, 2}
    assert (out[:, 1] == -1).all()


def test_indices_out_of_range_are_clamped(backend):
    logits, wild = torch.eye(2, device=backend.device), torch.tensor([-9, 10**12])
    tokens = sample_requests(logits, temperature=torch.zeros(2), rows=wild, requests=wild)
    assert tokens.tolist() == [0, 1]


def test_a_seeded_draw_depends_on_its_seed_and_position_alone(backend):
    logits = torch.zeros(5, 250, device=backend.device)
    seeds, positions = torch.tensor([7, 7, 7, 8, -1]), torch.tensor([3, 3, 4, 3, 3])
    first, second = (
        sample_requests(logits, seeds=seeds, positions=positions, generator=backend.generator(seed))
        for seed in (1, 2)
    )
    assert first[0] == first[1]
    assert len(set(first[1:4].tolist())) == 3
    assert torch.equal(first[:4], second[:4])
    assert first[4] != second[4]


def test_log_probabilities_are_those_of_a_float64_sort(backend, monkeypatch):
    monkeypatch.setattr(api, "_LOG_PROB_ELEMENTS", 100)
    logits = (torch.randn(5, 48, device=backend.device) * 4).round().bfloat16() / 2
    temperature, top_k, top_p = [0.7, 0.0, 1.0, 2.0], [0, 0, 5, 9], [0.8, 0.0, 0.0, 0.6]
    requests = [3, 0, 1, 2, 0]
    log_probs = processed_log_probs(
        logits,
        temperature=torch.tensor(temperature),
        top_k=torch.tensor(top_k),
        top_p=torch.tensor(top_p),
        requests=torch.tensor(requests),
        vocab_size=41,
    )
    for row, result, request in zip(logits, log_probs, requests, strict=True):
        expected = oracle.from_logits(row, temperature[request], top_k[request], top_p[request], 41)
        np.testing.assert_allclose(result.exp().cpu(), expected, rtol=1e-5)


def test_log_probabilities_cut_equal_logits_where_the_draws_do():
    log_probs = processed_log_probs(torch.zeros(1, 131_072, dtype=torch.bfloat16), top_p=0.9)
    assert log_probs[0].isfinite().nonzero().flatten().tolist() == list(range(117_965))


LOGITS, PAIR = torch.zeros(2, 4), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: sample([[0.0]]), "logits must be a tensor"),
        (lambda: sample(LOGITS[0]), r"logits must be \[batch, vocabulary"),
        (lambda: sample(LOGITS[:, :0]), r"vocabulary >= 1\], got \[2, 0\]"),
        (lambda: sample(LOGITS.long()), "must be float32, bfloat16 or float16"),
        (lambda: sample(LOGITS, temperature=-1), "temperature must be 0 or more"),
        (lambda: sample(LOGITS, temperature=None), "temperature must be a number"),
        (lambda: sample(LOGITS, top_k=-1), "top_k must be 0"),
        (lambda: sample(LOGITS, top_k=2.5), "top_k must be an integer"),
        (lambda: sample(LOGITS, top_k=torch.ones(2)), "top_k must be int32 or int64"),
        (lambda: sample(LOGITS, vocab_size=5), "vocab_size must be an integer from 1 to 4"),
        (lambda: top_p_sampling_from_probs(LOGITS, torch.ones(3)), r"top_p must be \[2\]"),
        (lambda: sample_requests(LOGITS, seeds=PAIR), "seeds and positions"),
        (lambda: sample_requests(LOGITS, out=PAIR.int()), r"out must be int64 \[2\]"),
        (lambda: sample_requests(LOGITS[:0], rows=PAIR), "have no rows"),
        (lambda: sample_requests(LOGITS, top_p=torch.ones(0), requests=PAIR), "have no entries"),
    ],
)
def test_a_bad_argument_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
