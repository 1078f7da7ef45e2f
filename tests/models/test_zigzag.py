import torch
from hypothesis import given
from hypothesis import strategies as st

from nla_megatron.models.zigzag import rank_positions


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(1, 4), st.data())
def test_a_rank_holds_one_chunk_from_each_end_of_every_sequence(chunk_sizes, cp_size, data):
    rank = data.draw(st.integers(0, cp_size - 1))
    lengths = [2 * cp_size * size for size in chunk_sizes]
    expected = []
    for sequence in torch.arange(sum(lengths)).split(lengths):
        chunks = sequence.chunk(2 * cp_size)
        expected += chunks[rank].tolist() + chunks[-1 - rank].tolist()
    bounds = torch.tensor([0, *lengths], dtype=torch.int32).cumsum(0)
    assert rank_positions(bounds, sum(lengths), rank, cp_size).tolist() == expected
