import pytest
import torch

from nla_megatron.injection.plan import rescale


def test_rescaling_sets_the_length_and_leaves_a_zero_vector_zero():
    scaled = rescale(torch.tensor([[3.0, 4.0], [0.0, 0.0]]), 150)
    torch.testing.assert_close(scaled, torch.tensor([[90.0, 120.0], [0.0, 0.0]]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rescaling_a_long_half_precision_vector_does_not_overflow(dtype):
    scaled = rescale(torch.full((1, 4), 9500.0, dtype=dtype), 80000)
    torch.testing.assert_close(scaled, torch.full((1, 4), 40000.0))
