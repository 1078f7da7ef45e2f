"""The chunked delta rule and its convolution, beside a loop over each row's tokens in float64."""

import pytest
import torch
import torch.nn.functional as F

from nla_megatron.kernels.delta_rule import CHUNK, causal_convolution, delta_rule

HEADS, KEYS, VALUES = 2, 5, 3
LENGTHS = [[1], [1, 1, 1], [CHUNK], [3, 2 * CHUNK + 1, 1, CHUNK + 7, CHUNK, 3]]


def drawn(*shapes):
    draws = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=draws).requires_grad_() for shape in shapes]


def assert_same_with_gradients(found, wanted, inputs):
    weights = [torch.randn_like(x) for x in found]
    gradients = [
        torch.autograd.grad(results, inputs, [w.to(results[0]) for w in weights], retain_graph=True)
        for results in (found, wanted)
    ]
    for ours, theirs in zip([*found, *gradients[0]], [*wanted, *gradients[1]], strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize("fading", [0.02, 30])
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
def test_the_delta_rule_is_its_definition_and_rows_do_not_see_one_another(lengths, fading):
    t = sum(lengths)
    shapes = [(t, HEADS, KEYS)] * 2 + [(t, HEADS, VALUES), (t, HEADS), (t, HEADS)]
    inputs = query, key, value, decay, strength, states = drawn(
        *shapes, (len(lengths), HEADS, KEYS, VALUES)
    )
    # Some heads forget at once, which is where a ratio of two decays would overflow.
    rates = torch.tensor([0.02, fading])
    tokens = query, F.normalize(key, dim=-1), value, -rates * decay.abs(), strength.sigmoid()

    outputs, ends = [], []
    for row, state in zip(torch.arange(t).split(lengths), states.double(), strict=True):
        for q, k, v, g, b in zip(*(x[row].double() for x in tokens), strict=True):
            state = g.exp()[:, None, None] * state
            correction = b[:, None] * (v - torch.einsum("hkv,hk->hv", state, k))
            state = state + k[:, :, None] * correction[:, None]
            outputs.append(torch.einsum("hkv,hk->hv", state, q))
        ends.append(state)
    wanted = torch.stack(outputs), torch.stack(ends)
    assert_same_with_gradients(delta_rule(*tokens, lengths, states), wanted, inputs)


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
def test_the_convolution_goes_on_from_each_rows_own_past(lengths):
    inputs = tokens, weight, past = drawn((sum(lengths), 6), (6, 4), (len(lengths), 3, 6))
    lines = [torch.cat(both) for both in zip(past, tokens.split(lengths), strict=True)]
    mixed = torch.cat([(line.unfold(0, 4, 1) * weight).sum(-1) for line in lines])
    wanted = mixed, torch.stack([line[-3:] for line in lines])
    assert_same_with_gradients(causal_convolution(tokens, weight, lengths, past), wanted, inputs)
