"""The serving kernels against plain formulas in float64. On CPU, in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from nla_megatron.kernels import dense_attention
from nla_megatron.kernels.paged_attention import attend_in_torch, attend_in_triton
from nla_megatron.kernels.rope import rotate_in_place
from nla_megatron.kernels.swiglu import swiglu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
BLOCK = 16


def assert_close(got, wanted):
    error = (got.double() - wanted).norm() / wanted.norm()
    assert error < (1e-5 if got.dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "groups", "dim"), [(14, 2, 128), (2, 2, 8), (2, 1, 256)])
@pytest.mark.parametrize(
    ("counts", "look_back", "cap"),
    [
        *[([1, 1, 1, 0], 1000, None), ([1, 1, 1, 0], 4, None), ([1, 1, 1, 0], 1000, 0.5)],
        *[([1, 70, 9, 0], 1000, None), ([1, 37, 40, 0], 4, None), ([1, 37, 9, 0], 4, 0.5)],
    ],
)
def test_paged_attention_equals_dense_attention(
    dtype, heads, groups, dim, counts, look_back, cap, monkeypatch
):
    monkeypatch.setattr(dense_attention, "QUERIES_AT_ONCE", 16)
    torch.manual_seed(0)
    lengths, tokens = [1, 70, 48, 0], sum(counts) + 3
    query = torch.randn(tokens, heads, dim + 16, device=DEVICE, dtype=dtype)[..., :dim]
    # Whatever no request has written is NaN, as a real cache's may be.
    cache = torch.full((2, 20, BLOCK, groups, dim), torch.nan, device=DEVICE, dtype=dtype)
    table = torch.randperm(20, device=DEVICE).view(4, 5).int()
    bounds = torch.tensor([0, *counts], device=DEVICE).cumsum(0).int()
    wanted = torch.zeros(query.shape, device=DEVICE, dtype=torch.float64)
    for request, (count, length) in enumerate(zip(counts[:3], lengths, strict=False)):
        position = torch.arange(length, device=DEVICE)
        pair = torch.randn(2, length, groups, dim, device=DEVICE, dtype=dtype)
        cache[:, table[request, position // BLOCK], position % BLOCK] = pair
        k, v = pair.double().repeat_interleave(heads // groups, dim=2)
        rows = slice(bounds[request], bounds[request + 1])
        distance = position[-count:, None] - position
        scores = 0.1 * torch.einsum("qhd,khd->hqk", query[rows].double(), k)
        scores = cap * (scores / cap).tanh() if cap else scores
        scores = scores.masked_fill((distance < 0) | (distance > look_back), -torch.inf)
        wanted[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    lengths = torch.tensor(lengths, device=DEVICE).int()
    arguments = (query, *cache, bounds, lengths, table, 0.1, look_back, cap)
    assert_close(attend_in_triton(*arguments, decode=max(counts) == 1), wanted)
    assert_close(attend_in_torch(*arguments), wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("dim", "turned"), [(128, 128), (24, 12)])
def test_rope_turns_each_pair_of_channels_and_leaves_the_rest(dtype, dim, turned):
    torch.manual_seed(0)
    whole = torch.randn(5, 3, 2 * dim, device=DEVICE, dtype=dtype)
    angles = (4000 * torch.rand(50, 1, turned // 2, device=DEVICE)).repeat(1, 1, 2)
    positions = torch.tensor([0, 49, 7, 7, 1], device=DEVICE).int()
    wanted = whole.double()
    x, y = wanted[..., :turned].chunk(2, -1)
    angle = angles[positions].double()
    wanted[..., :turned] = (
        torch.cat([x, y], -1) * angle.cos() + torch.cat([-y, x], -1) * angle.sin()
    )
    rotate_in_place(whole[..., :dim], angles, positions)
    assert_close(whole, wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_swiglu_equals_its_formula(dtype):
    torch.manual_seed(0)
    joined = 5 * torch.randn(3, 1, 2 * 1100, device=DEVICE, dtype=dtype)
    gate, value = joined.double().chunk(2, -1)
    assert_close(swiglu(joined), F.silu(gate) * value)
