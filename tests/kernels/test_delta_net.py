"""Gated DeltaNet's kernels beside plain torch. On CPU, ours run in Triton's interpreter."""

from itertools import accumulate

import pytest
import torch

from nla_megatron.kernels import delta_chunks
from nla_megatron.kernels.delta_rule import Projected, State, Weights, mix_in_torch
from nla_megatron.kernels.delta_steps import Rows, advance_in_triton
from nla_megatron.kernels.gated_norm import gated_norm_in_torch, gated_norm_in_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ODD, QWEN_27B = (2, 2, 6, 40), (16, 3, 128, 128)
"""Groups, heads of a group, and the widths of a key and of a value."""
CASES = [
    pytest.param(ODD, torch.float32, id="odd"),
    pytest.param(QWEN_27B, torch.float32, id="27B-fp32", marks=pytest.mark.gpu),
    pytest.param(QWEN_27B, torch.bfloat16, id="27B-bf16", marks=pytest.mark.gpu),
]


class Block:
    """Random weights and a random projection, whose parts are views as they are in the model."""

    def __init__(self, shape, dtype, tokens):
        torch.manual_seed(0)
        groups, size, self.keys, values = shape
        self.widths = [2 * self.keys + size * values, size * values, size, size]
        self.heads, channels = groups * size, groups * self.widths[0]
        self.leaves = [
            x.to(DEVICE, dtype).requires_grad_()
            for x in (
                torch.randn(tokens, groups, sum(self.widths)),
                0.5 * torch.randn(channels, 4),
                torch.linspace(-4, 3, self.heads),  # from a long memory to none
                torch.linspace(1, -8, self.heads),
            )
        ]
        self.cache = State(
            torch.randn(6, 3, channels).to(DEVICE, dtype),
            torch.randn(6, self.heads, self.keys, values, device=DEVICE),
        )

    def parts(self, dtype=None):
        projected, *weights = (x.to(dtype or x.dtype) for x in self.leaves)
        inputs, _, strength, decay = projected.split(self.widths, -1)
        return Projected(inputs, strength, decay), Weights(*weights)


def error(found, wanted):
    return ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()


def limit(dtype):
    return 1e-5 if dtype == torch.float32 else 2e-2


def rows_of(firsts, ends, sources, targets=None):
    bounds = (torch.tensor(x, device=DEVICE).int() for x in (firsts, ends))
    return Rows(*bounds, *(torch.tensor(x, device=DEVICE) for x in (sources, targets or sources)))


def copy_of(state):
    return State(*(x.clone() for x in state))


@pytest.mark.parametrize(("shape", "dtype"), CASES)
@pytest.mark.parametrize("lengths", [[1, 1, 1], [1, 19, 2]], ids=["decoding", "prompts"])
@torch.no_grad()
def test_a_step_advances_its_rows_states_in_place_and_no_others(shape, dtype, lengths):
    count, slots, bounds = sum(lengths), [4, 0, 2], list(accumulate(lengths, initial=0))
    block = Block(shape, dtype, count + 1)
    cache, (tokens, weights) = copy_of(block.cache), block.parts(torch.float32)
    start = State(*(x[slots] for x in cache))
    wanted, ends = mix_in_torch(tokens.at(slice(count)), weights, block.keys, lengths, start)

    padded = rows_of(bounds, [*bounds[1:], count], [*slots, -1])
    found = advance_in_triton(*block.parts(), padded, cache, cache)
    assert error(found[:count], wanted) < limit(dtype)
    assert not found[count:].any()
    assert torch.equal(cache.recent[slots].float(), ends.recent)
    assert error(cache.memory[slots], ends.memory) < limit(dtype)
    assert all(
        torch.equal(now[1::2], old[1::2]) for now, old in zip(cache, block.cache, strict=True)
    )


@pytest.mark.parametrize(("shape", "dtype"), CASES)
@torch.no_grad()
def test_a_prompt_that_goes_on_from_a_snapshot_ends_in_the_same_bits(shape, dtype):
    block = Block(shape, dtype, 9)
    whole, snapshots = copy_of(block.cache), State(*map(torch.zeros_like, block.cache))
    advance_in_triton(*block.parts(), rows_of([0, 0], [2, 5], [3, 3], [0, 1]), whole, snapshots)
    assert all(map(torch.equal, whole, block.cache))

    wanted = advance_in_triton(*block.parts(), rows_of([0], [9], [3]), whole, whole)
    for slot, first in enumerate([2, 5]):
        rest = rows_of([first], [9], [slot])
        found = advance_in_triton(*block.parts(), rest, snapshots, snapshots)
        assert torch.equal(found[first:], wanted[first:])
        assert all(torch.equal(a[slot], b[3]) for a, b in zip(snapshots, whole, strict=True))


@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_the_gated_norm_equals_torchs_with_its_gradients(shape, dtype):
    block = Block(shape, dtype, 7)
    heads, gain = torch.randn(7, block.heads, shape[3]), 1 + 0.3 * torch.randn(shape[3])
    heads, gain = (x.to(DEVICE, dtype).requires_grad_() for x in (heads, gain))
    gate, results = block.leaves[0].split(block.widths, -1)[1], []
    through = torch.randn_like(heads).flatten(1)
    for run in (gated_norm_in_triton, gated_norm_in_torch):
        out = run(heads, gate, gain, 1e-2)
        results.append([out, *torch.autograd.grad(out, [heads, gate, gain], through)])
    assert max(map(error, *results)) < limit(dtype)


@pytest.mark.gpu
@pytest.mark.skipif(not delta_chunks.is_installed(), reason="needs fla-core")
def test_flash_linear_attention_equals_torch_on_packed_rows_with_its_gradients():
    """The control runs the rows as one, so that each sees the one before."""
    lengths = [3, 253, 1, 64, 130]
    block = Block(QWEN_27B, torch.bfloat16, sum(lengths))
    bounds = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    through = torch.randn(sum(lengths), block.heads, QWEN_27B[3], device=DEVICE)

    def with_gradients(out):
        projected, *others = torch.autograd.grad(out, block.leaves, through.to(out.dtype))
        inputs, _, strength, decay = projected.split(block.widths, -1)
        return [out, *inputs.split(block.keys, -1), strength, decay, *others]

    found = with_gradients(delta_chunks.mix_in_chunks(*block.parts(), block.keys, bounds))
    wanted, leaking = (
        with_gradients(mix_in_torch(*block.parts(torch.float32), block.keys, rows)[0])
        for rows in (lengths, [sum(lengths)])
    )
    errors = list(map(error, found, wanted))
    assert max(errors) < 3e-2, errors
    assert error(found[0], leaking[0]) > 0.1
