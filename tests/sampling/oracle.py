"""What a sampler should draw, by a float64 sort in NumPy, and a test of draws against that."""

import numpy as np
import torch
from scipy.stats import chi2

ROUNDING = 2e-6
"""A token whose preceding mass is this close to p may fall on either side in fp32."""


def from_logits(row, temperature=1.0, top_k=0, top_p=1.0, vocab_size=None, slack=0.0):
    logits = np.nan_to_num(row.double().cpu().numpy(), nan=-np.inf, neginf=-np.inf, posinf=np.inf)
    logits[vocab_size or len(logits) :] = -np.inf
    if temperature == 0 or top_k == 1 or not np.isfinite(logits.max()):
        return _one_hot(logits)
    weights = np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(logits):
        weights[logits < np.sort(logits)[-top_k]] = 0
    return _nucleus(logits, weights / weights.sum(), top_p, slack)


def from_probs(row, top_p, slack=0.0):
    probs = row.double().cpu().numpy()
    if top_p <= 0 or probs.max() <= 0:
        return _one_hot(probs)
    return _nucleus(probs, probs.copy(), top_p, slack)


def _nucleus(scores, probs, top_p, slack):
    if 0 < top_p < 1:
        order = np.argsort(-scores, kind="stable")
        ahead = np.concatenate([[0], np.cumsum(probs[order])[:-1]])
        probs[order[ahead > max(0, float(np.float32(top_p)) + slack)]] = 0
    return probs / probs.sum()


def _one_hot(scores):
    return (np.arange(len(scores)) == scores.argmax()).astype(float)


def assert_follows(tokens, oracle, *args, **settings):
    """Fail if a token is outside the support, or the counts are off at the 1e-6 level."""
    expected, generous = oracle(*args, **settings), oracle(*args, **settings, slack=ROUNDING)
    tokens = tokens.cpu().numpy()
    assert tokens.min() >= 0 and tokens.max() < len(expected), "an id is out of range"
    assert generous[tokens].all(), f"outside the support: {set(tokens[generous[tokens] == 0])}"
    strict = oracle(*args, **settings, slack=-ROUNDING)
    if np.abs(generous - strict).sum() ** 2 * len(tokens) > 0.1:
        # A heavy token sits on the boundary, so judge the draws among the others.
        expected, tokens = strict, tokens[strict[tokens] > 0]
    counts = np.bincount(tokens, minlength=len(expected))
    # Fine bins by id see a wrong token, and coarse bins by rank see a tilt.
    by_id, by_rank = np.arange(len(expected)), np.argsort(-expected, kind="stable")
    for order, least in (by_id, 10), (by_rank, max(10, len(tokens) / 50)):
        chance = _chi_square(counts[order], expected[order] * len(tokens), least)
        assert chance > 1e-6, f"counts like these have a chance of {chance:.1e}"


def _chi_square(counts, expected, least):
    cumulative, starts = np.cumsum(expected), [0]
    while True:
        before = cumulative[starts[-1] - 1] if starts[-1] else 0
        end = np.searchsorted(cumulative, before + least) + 1
        if end >= len(expected) or cumulative[-1] - cumulative[end - 1] < least:
            break
        starts.append(end)
    if len(starts) == 1:
        return 1.0
    counts, expected = np.add.reduceat(counts, starts), np.add.reduceat(expected, starts)
    return chi2.sf(((counts - expected) ** 2 / expected).sum(), len(starts) - 1)


def zipf_logits(width, dtype=torch.float32, exponent=1.3, seed=0):
    """Return a row with a language model's long tail, its likely tokens in no order."""
    ranks = torch.randperm(width, generator=torch.Generator().manual_seed(seed)) + 1
    return (8 - exponent * ranks.log()).to(dtype)


def flat_logits(width, dtype=torch.float32, seed=0):
    return torch.randn(width, generator=torch.Generator().manual_seed(seed)).to(dtype)
