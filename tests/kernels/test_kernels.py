"""The kernels against plain formulas in float64. On CPU, in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from nla_megatron.kernels import dense_attention, fp8
from nla_megatron.kernels.log_probs import log_probs
from nla_megatron.kernels.paged_attention import attend_in_torch, attend_in_triton
from nla_megatron.kernels.rms_norm import rms_norm
from nla_megatron.kernels.rope import rotate, rotate_into_cache, rotate_into_cache_in_torch
from nla_megatron.kernels.swiglu import swiglu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
BLOCK = 16


def assert_close(got, wanted):
    error = (got.double() - wanted).norm() / wanted.norm()
    assert error < (1e-5 if got.dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "groups", "dim"),
    [(14, 2, 128), (2, 2, 8), (2, 1, 256), pytest.param(16, 2, 512, marks=pytest.mark.gpu)],
)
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
    lengths, tokens = [1, 70, 48, 0], sum(counts) + (1 if max(counts) == 1 else 3)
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


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 5, 33, 300])
@pytest.mark.parametrize(
    ("inputs", "outputs", "gated"), [(48, 32, False), (3584, 4608, False), (18944, 3584, True)]
)
def test_a_product_in_fp8_is_that_of_the_rounded_values(count, inputs, outputs, gated):
    torch.manual_seed(0)
    rows = torch.randn(count, inputs * (1 + gated), device=DEVICE, dtype=torch.bfloat16)
    rows *= torch.tensor([[1], [0], [1e-3], [30]], device=DEVICE).repeat(count, 1)[:count]
    weight = fp8.quantize(torch.randn(outputs, inputs, device=DEVICE))
    bias = None if gated else torch.randn(outputs, device=DEVICE, dtype=torch.bfloat16)
    on_cpu = [tensor.cpu() for tensor in weight], None if gated else bias.cpu()
    wanted = fp8.linear(rows.cpu(), *on_cpu, gated=gated).double()
    errors = (fp8.linear(rows, weight, bias, gated=gated).cpu() - wanted).norm(dim=1)
    # A value halfway between two of FP8's may go either way, which a short row feels.
    shares = errors / wanted.norm(dim=1).clamp(min=1e-30)
    assert shares.mean() < 0.02 and shares.max() < 0.06


def assert_same_both_ways(ours, formula, values):
    """Compare the results, and the gradients of `values` for one random gradient of those."""
    exact = values.double().requires_grad_()
    got, wanted = ours(values.requires_grad_()), formula(exact)
    assert_close(got, wanted)
    got.backward(gradient := torch.randn_like(got))
    wanted.backward(gradient.double())
    assert_close(values.grad, exact.grad)


def angle_table(dim):
    return (4000 * torch.rand(50, 1, 1, dim // 2, device=DEVICE)).repeat(1, 1, 1, 2)


def turned(heads, angles):
    x, y = heads.double().chunk(2, -1)
    return heads * angles.double().cos() + torch.cat([-y, x], -1) * angles.double().sin()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [128, 24])
def test_rope_turns_rows_and_packed_sequences_by_their_positions(dtype, dim):
    torch.manual_seed(0)
    angles = angle_table(dim)
    rows = torch.randn(5, 2, 3, 2 * dim, device=DEVICE, dtype=dtype)[..., :dim]
    assert_same_both_ways(lambda x: rotate(x, angles), lambda x: turned(x, angles[:5]), rows)

    bounds, positions = torch.tensor([0, 3, 3, 4, 6], device=DEVICE).int(), [0, 1, 2, 0, 0, 1]
    assert_same_both_ways(
        lambda x: rotate(x, angles, bounds),
        lambda x: turned(x, angles[positions, 0]),
        torch.randn(6, 3, dim, device=DEVICE, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [128, 24])
@pytest.mark.parametrize("write", [rotate_into_cache, rotate_into_cache_in_torch])
def test_keys_are_cached_turned_and_values_as_they_are_but_not_in_the_spare_block(
    dtype, dim, write
):
    torch.manual_seed(0)
    mixed, angles = torch.randn(4, 2, 5, dim, device=DEVICE, dtype=dtype), angle_table(dim)
    query, key, value = mixed[:, :, :3], mixed[:, :, 3], mixed[:, :, 4]
    positions, blocks = torch.tensor([[0, 49, 7, 8], [2, 0, 3, 1]], device=DEVICE).int()
    cache = torch.randn(2, 4, BLOCK, 2, dim, device=DEVICE, dtype=dtype)
    wanted, kept = cache.double(), [0, 1, 3]
    pairs = torch.stack([turned(key, angles[positions, 0]), value])
    wanted[:, blocks[kept], positions[kept] % BLOCK] = pairs[:, kept]
    where = {"angles": angles, "positions": positions, "blocks": blocks, "spare_block": 3}
    got = write(query, key, value, *cache, **where)
    assert_close(got, turned(query.flatten(1, 2), angles[positions, 0]))
    assert_close(cache, wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_swiglu_equals_its_formula(dtype):
    torch.manual_seed(0)
    joined = 5 * torch.randn(3, 1, 2 * 1100, device=DEVICE, dtype=dtype)
    assert_same_both_ways(swiglu, lambda x: F.silu(x[..., :1100]) * x[..., 1100:], joined)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("zero_centered", [False, True])
def test_rms_norm_equals_its_formula(dtype, zero_centered):
    torch.manual_seed(0)
    hidden, weight = torch.randn(3, 2, 200, device=DEVICE, dtype=dtype).split([2, 1], 0)
    hidden, weight = hidden[..., :72], weight[0, 0, :72]
    wanted = F.rms_norm(hidden.double(), [72], weight.double() + zero_centered, 0.1)
    assert_close(rms_norm(hidden, weight, eps=0.1, zero_centered=zero_centered), wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_log_probs_equal_a_log_softmax_that_ignores_padding(dtype):
    torch.manual_seed(0)
    logits = 4 * torch.randn(3, 9000, device=DEVICE, dtype=dtype) + 30
    logits[:, 8000:] = torch.finfo(dtype).min
    labels = torch.tensor([0, 7999, 4096], device=DEVICE)
    assert_same_both_ways(
        lambda x: log_probs(x, labels),
        lambda x: -F.cross_entropy(x, labels, reduction="none"),
        logits,
    )
