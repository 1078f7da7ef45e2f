import pytest
import torch

from nla_megatron.sampling.batch import Batch
from nla_megatron.sampling.shard import Shard
from nla_megatron.sampling.shard_kernels import TritonShard
from tests.launch import torchrun


@pytest.mark.parametrize("ranks", [2, 4])
def test_shards_give_every_rank_the_same_exact_draws(ranks):
    output = torchrun(ranks, "-m", "tests.sampling.sharded_ranks", cold=True).stdout
    assert output.count("sharded sampling is exact") == ranks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernels_pass_over_a_shard_as_plain_torch_does(kernels, dtype):
    scores = torch.randn(3, 2500, device=kernels.device).to(dtype)
    scores[:, :3] = torch.tensor([torch.nan, -torch.inf, -0.0])
    rows = torch.tensor([2, 0], device=kernels.device)
    batch = Batch(scores, False, 2, 4901, 0.8, 0, 1.0, rows)
    plain, fast = Shard(batch, first_id=2500), TritonShard(batch, first_id=2500)

    best = plain.best_place()
    assert torch.equal(fast.best_place(), best)
    cut, shift = best + 2 ** (plain.place_bits - 8), plain.place_bits - 12
    for weighed_from in None, best:
        arguments = (weighed_from, cut, best >> (shift + 7), shift, 7)
        expected = plain.histogram(*arguments)
        assert expected.count_nonzero() > 2
        torch.testing.assert_close(fast.histogram(*arguments), expected, rtol=1e-5, atol=0)
    winners = [shard.fastest(best, cut, rows[:, None]) % 2**32 for shard in (plain, fast)]
    assert torch.equal(*winners)
