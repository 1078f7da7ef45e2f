"""Run by test_sharded.py on each rank: sample from shards, and compare with the whole row."""

from unittest import mock

import torch
import torch.distributed as dist

from nla_megatron.compat.devices import share_gpus_if_needed
from nla_megatron.compat.gloo import wait_for_gloo_at_exit
from nla_megatron.sampling import sample, sample_requests
from tests.sampling import oracle

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
WIDTH, BATCH = (129_280, 20_000) if GPU else (96, 4000)


def shard_of(logits):
    return logits.to(DEVICE).chunk(dist.get_world_size(), dim=-1)[dist.get_rank()]


def agreed(tokens):
    first = tokens.clone()
    dist.broadcast(first, 0)
    assert torch.equal(tokens, first), "the ranks disagree"
    return tokens


def check_frequencies(row, calls, **options):
    shard = shard_of(row).expand(BATCH, -1)
    calls = calls if GPU else 1
    tokens = torch.cat([sample(shard, group=dist.group.WORLD, **options) for _ in range(calls)])
    oracle.assert_follows(agreed(tokens), oracle.from_logits, row, **options)


def check_mixed_batch():
    logits = oracle.flat_logits(WIDTH).round().repeat(7, 1)
    logits[0], logits[1], logits[2, -2:] = torch.nan, -torch.inf, torch.inf
    tokens = sample(
        shard_of(logits),
        temperature=torch.tensor([1.0, 1, 1, 0, 1, 1, 1]),
        top_k=torch.tensor([0, 3, 0, 0, 1, 0, 10**7]),
        top_p=torch.tensor([0.9, 0, 0.9, 0, 0, 1e-9, 1e-9]),
        group=dist.group.WORLD,
    )
    assert agreed(tokens).tolist() == [0, 0, WIDTH - 2] + [logits[3].argmax()] * 4


def check_seeds():
    seeds, rows = torch.tensor([5, 6, 7, 5]), torch.zeros(4, dtype=torch.long)
    shard = shard_of(torch.zeros(1, WIDTH))
    tokens = sample_requests(shard, rows=rows, seeds=seeds, positions=rows, group=dist.group.WORLD)
    assert agreed(tokens)[0] == tokens[3] and len(tokens.unique()) > 1


def check_unsharded_ranks_agree():
    generator = torch.Generator(DEVICE).manual_seed(1)
    logits = oracle.flat_logits(WIDTH).to(DEVICE).expand(64, -1)
    agreed(sample(logits, top_p=0.9, generator=generator))


def check_traffic():
    """These are the figures in docs/sampler.md."""
    for dtype, top_k, expected in [
        (torch.bfloat16, 0, (7, 4368)),
        (torch.float32, 0, (9, 7184)),
        (torch.bfloat16, 50, (10, 6448)),
        (torch.float32, 50, (14, 11_408)),
    ]:
        shard = shard_of(oracle.flat_logits(129_280, dtype)[None])
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            sample(shard, top_k=top_k, top_p=0.95, group=dist.group.WORLD)
        assert (spy.call_count, sum(call.args[0].nbytes for call in spy.mock_calls)) == expected


if __name__ == "__main__":
    share_gpus_if_needed()
    wait_for_gloo_at_exit()
    if GPU:
        torch.cuda.set_device(dist.get_node_local_rank())
    dist.init_process_group("nccl" if GPU else "gloo")
    torch.manual_seed(dist.get_rank())
    check_frequencies(oracle.zipf_logits(WIDTH, torch.bfloat16), 50, top_p=0.95)
    check_frequencies(oracle.flat_logits(WIDTH), 2, top_p=0.3, temperature=0.7)
    check_frequencies(oracle.flat_logits(WIDTH).round(), 2, top_k=20, top_p=0.9)
    # The last rank then holds nothing but padding.
    check_frequencies(oracle.flat_logits(WIDTH, torch.float16), 2, vocab_size=WIDTH // 2 - 3)
    check_mixed_batch()
    check_seeds()
    check_unsharded_ranks_agree()
    check_traffic()
    print("sharded sampling is exact")
    dist.destroy_process_group()
