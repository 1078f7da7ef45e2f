"""The edges of the semantics, on the twin and on the kernels."""

import pytest
import torch

from nla_megatron.sampling import sample, sample_requests, top_p_sampling_from_probs, twin
from tests.sampling import oracle

INF, NAN = float("inf"), float("nan")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on inf and NaN


def drawn(tokens):
    return set(tokens.tolist())


def test_a_row_of_nan_gives_an_id_in_range_and_spares_its_neighbour(backend):
    probs = torch.tensor([[NAN, NAN, NAN], [0, 1, 0]], device=backend.device)
    assert top_p_sampling_from_probs(probs, 0.9).tolist() == [0, 1]
    assert sample(probs.log(), top_p=0.9).tolist() == [0, 1]


@pytest.mark.parametrize("top_k", [0, 5])
def test_a_row_with_no_mass_gives_an_id_in_range(backend, top_k):
    logits = torch.full((1, 999), -INF, device=backend.device)
    assert sample(logits, top_k=top_k, top_p=0.9).tolist() == [0]


def test_probabilities_with_no_mass_give_their_argmax(backend):
    probs = torch.tensor([[0.0, 0, 0], [-3, -1, -2]], device=backend.device)
    assert top_p_sampling_from_probs(probs, 0.9).tolist() == [0, 1]


def test_nan_is_never_drawn_and_an_infinite_logit_always_is(backend):
    assert drawn(sample(backend.repeat([NAN, 0, NAN, 0], 10), top_p=0.9)) == {1, 3}
    assert drawn(sample(backend.repeat([9, INF, NAN, INF], 2), top_k=3)) == {1}


def unmix(bits):
    """Return the state from which SplitMix64's first output is `bits`."""
    for shift, factor in (31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1):
        bits = (bits ^ (bits >> shift) ^ (bits >> 2 * shift)) * pow(factor, -1, 2**64) % 2**64
    return (bits - 0x9E3779B97F4A7C15) % 2**64


def seed_that_gives(bits, index):
    """Return a seed and position whose stream has about `bits` as its output number `index`."""
    for nudge in range(64):
        stream = (unmix(bits ^ nudge) - index * 0x9E3779B97F4A7C15) % 2**64
        if (seed := unmix(unmix(stream))) < 2**63:
            stream = twin.split_mix(twin.split_mix(torch.tensor(seed), 0), 0)
            assert twin.split_mix(stream, torch.tensor(index)).item() % 2**64 == bits ^ nudge
            return seed
    raise AssertionError("no seed found")


@pytest.mark.parametrize("bits", [0, 2**64 - 1])
def test_a_token_without_mass_is_not_drawn_at_either_end_of_the_uniform(backend, bits):
    # Output 0 picks the twin's token, and in the kernel the three from 2**17 race the tokens.
    seeds = torch.tensor([seed_that_gives(bits, index) for index in (0, *range(2**17, 2**17 + 3))])
    logits = torch.tensor([[-INF, 0, -INF]] * 4, device=backend.device)
    assert drawn(sample_requests(logits, seeds=seeds, positions=torch.zeros_like(seeds))) == {1}


def test_the_token_that_crosses_p_is_kept(backend):
    probs = backend.repeat([0.5, 0.39999, 0.10001], 30)
    assert drawn(top_p_sampling_from_probs(probs, 0.9)) == {0, 1, 2}


def test_a_token_with_exactly_p_ahead_is_kept_and_the_next_is_not(backend):
    probs = backend.repeat([0.25, 0.5, 0.25], 16)
    assert drawn(top_p_sampling_from_probs(probs, 0.5)) == {0, 1}


def test_a_token_is_not_lost_to_a_smaller_one_in_the_top_tokens_group(backend):
    probs = torch.zeros(300)
    probs[[0, 1, 299]] = torch.tensor([0.4, 0.25, 0.35])
    assert drawn(top_p_sampling_from_probs(backend.repeat(probs, 12), 0.5)) == {0, 299}


def test_probabilities_are_not_renormalised(backend):
    assert drawn(top_p_sampling_from_probs(backend.repeat([0.2, 0.2, 0.2], 16), 0.5)) == {0, 1, 2}


def test_p_of_zero_is_argmax_for_probabilities_and_no_filter_for_logits(backend):
    probs = backend.repeat([0.45, 0.55], 10)
    assert drawn(top_p_sampling_from_probs(probs, 0.0)) == {1}
    assert drawn(sample(probs.log(), top_p=0.0)) == {0, 1}


@pytest.mark.parametrize("top_p", [1.0, NAN])
def test_p_of_one_or_nan_is_no_filter(backend, top_p):
    assert drawn(top_p_sampling_from_probs(backend.repeat([2.0, 2.0], 10), top_p)) == {0, 1}


@pytest.mark.parametrize("greedy", [{"top_k": 1}, {"temperature": 0}, {"top_p": 1e-30}])
def test_greedy_settings_give_the_first_of_the_largest(backend, greedy):
    assert drawn(sample(backend.repeat([5.0, 5, 1], 6), **greedy)) == {0}


@pytest.mark.parametrize("batch", [1, 8])
def test_top_k_keeps_ties_at_the_kth_value(backend, batch):
    logits = torch.tensor([[2.0, 1, 1, 1]] * batch, device=backend.device)
    unseen = {0, 1, 2, 3}
    for _ in range(100):
        if not (unseen := unseen - drawn(sample(logits, top_k=2))):
            break
    assert not unseen


def test_top_p_applies_to_what_top_k_left(backend):
    logits = backend.repeat([0.4, 0.3, 0.2, 0.1], 8).log()
    assert drawn(sample(logits, top_k=2, top_p=0.5)) == {0}


def test_equal_logits_are_cut_by_id(backend):
    on_gpu = backend.device == "cuda"
    logits = torch.zeros(1, 131_072, dtype=torch.bfloat16, device=backend.device)
    calls, size = (100, 20_000) if on_gpu else (1, 2 if backend.interpreted else 64)
    tokens = torch.cat([sample(logits.expand(size, -1), top_p=0.9) for _ in range(calls)])
    assert tokens.max() <= 117_964
    if on_gpu:
        assert drawn(tokens) == set(range(117_965))


def test_padding_is_never_drawn(backend):
    tokens = sample(backend.repeat([0.0] * 8, 25), vocab_size=5)
    assert drawn(tokens) == {0, 1, 2, 3, 4}
    oracle.assert_follows(tokens, oracle.from_logits, torch.zeros(5))
    assert drawn(sample(backend.repeat([0.0, 1, 9], 1), vocab_size=2, temperature=0)) == {1}


@pytest.mark.parametrize("view", [lambda buffer: buffer[:, :5], lambda buffer: buffer[:, 1::2]])
def test_a_view_gives_the_tokens_of_its_contiguous_copy(backend, view):
    buffer = torch.arange(16.0, device=backend.device).view(2, 8) / 4
    for seed in range(3):
        strided = sample(view(buffer), top_p=0.9, generator=backend.generator(seed))
        copied = sample(view(buffer).contiguous(), top_p=0.9, generator=backend.generator(seed))
        assert torch.equal(strided, copied)


def test_an_empty_batch_and_a_vocabulary_of_one(backend):
    empty = sample(torch.empty(0, 7, device=backend.device))
    assert (empty.shape, empty.dtype, empty.device.type) == ((0,), torch.int64, backend.device)
    assert sample(torch.ones(2, 1, device=backend.device), top_p=0.5).tolist() == [0, 0]


def test_extreme_temperatures_are_the_limits_of_ordinary_ones(backend):
    logits = backend.repeat([-INF, 3.0, 50.0], 10)
    assert drawn(sample(logits, temperature=1e-38)) == {2}
    assert drawn(sample(logits, temperature=INF)) == {1, 2}
