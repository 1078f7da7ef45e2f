from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.datasets.utils import Split

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.activations import open_activations
from nla_megatron.prompts.samples import Sample, Samples
from nla_megatron.training.micro_batch import MicroBatch
from nla_megatron.training.sample_stream import Rows, SampleStream
from tests.tiny import tiny_sidecar, tiny_tokenizer, tiny_vectors


def stream(samples, seq_length=16, split=Split.train):
    rows = Rows(samples, range(len(samples)), max(len(sample.vectors) for sample in samples))
    return SampleStream(rows, split, seq_length, scale=None, seed=0)


def shares(samples, *, cp_size=1, packed=True, seq_length=16, **options):
    rows = stream(samples, seq_length)
    batch = torch.utils.data.default_collate([rows[index] for index in range(len(samples))])
    config = SimpleNamespace(
        context_parallel_size=cp_size,
        tensor_model_parallel_size=1,
        **dict.fromkeys(["fp8", "fp4", "is_hybrid_model"]),
    )
    return [MicroBatch.of(batch, config, rank, packed=packed, **options) for rank in range(cp_size)]


@st.composite
def numbered_samples(draw):
    """Every token is a number of its own, and each vector holds the number of its site."""
    samples = []
    for index in range(draw(st.integers(1, 4))):
        length = draw(st.integers(2, 16))
        prompt = draw(st.integers(1, length - 1))
        tokens = [100 * (index + 1) + position for position in range(length)]
        sites = sorted(draw(st.sets(st.integers(0, prompt - 1))))
        vectors = np.array([tokens[site] for site in sites], np.float32).reshape(-1, 1)
        samples.append(Sample(tokens, prompt, sites, vectors))
    return samples


@settings(max_examples=60)
@given(numbered_samples(), st.sampled_from([1, 2, 4]), st.booleans())
def test_each_vector_and_each_response_token_reaches_one_rank_in_its_place(
    samples, cp_size, packed
):
    injected, predicted = [], []
    for batch in shares(samples, cp_size=cp_size, packed=packed):
        is_site = batch.plan.slots >= 0
        assert (
            batch.plan.vectors[batch.plan.slots[is_site], 0].tolist()
            == batch.tokens[is_site].tolist()
        )
        injected += batch.tokens[is_site].tolist()
        real, is_token = batch.loss_mask == 1, batch.tokens > 0
        assert torch.equal(batch.tokens.T.flatten()[batch.loss_rows][real] + 1, batch.labels[real])
        assert torch.equal(batch.positions[is_token], batch.tokens[is_token] % 100)
        predicted += batch.labels[real].tolist()
    assert sorted(injected) == [s.tokens[site] for s in samples for site in s.sites]
    assert sorted(predicted) == [token for s in samples for token in s.tokens[s.prompt_length :]]


@settings(max_examples=30)
@given(numbered_samples())
def test_packing_pads_for_alignment_only(samples):
    (batch,) = shares(samples)
    assert 0 <= batch.tokens.numel() - sum(len(sample.tokens) - 1 for sample in samples) < 8


@st.composite
def similar_samples(draw):
    """With two tokens and two vectors to choose from, starts are often alike."""
    samples = []
    for _ in range(draw(st.integers(2, 5))):
        tokens = draw(st.lists(st.sampled_from([1, 1, 1, 2]), min_size=2, max_size=8))
        prompt = draw(st.integers(1, len(tokens)))
        sites = sorted(draw(st.sets(st.integers(0, min(prompt - 1, 2)))))
        vectors = np.array([[draw(st.sampled_from([5, 6]))] for _ in sites], np.float32)
        samples.append(Sample(tokens, prompt, sites, vectors.reshape(-1, 1)))
    return samples


@settings(max_examples=150)
@given(similar_samples())
def test_with_a_shared_prompt_each_loss_still_sees_exactly_its_own_rows_past(samples):
    def pasts(batch):
        """Return, for each position with a loss, its label and all that it attends to."""
        slots, vectors = batch.plan.slots[0].tolist(), batch.plan.vectors[:, 0].tolist()
        written = [vectors[slot] if slot >= 0 else None for slot in slots]
        inputs = list(
            zip(batch.tokens[0].tolist(), batch.positions[0].tolist(), written, strict=True)
        )
        packing, real = batch.packing, batch.loss_mask == 1
        keys = getattr(packing, "keys", torch.arange(len(inputs)))
        rows = keys.split(getattr(packing, "key_bounds", packing.cu_seqlens_kv).diff().tolist())
        for at, row, label in zip(
            batch.loss_rows[real], batch.loss_samples[real], batch.labels[real], strict=True
        ):
            yield int(label), [inputs[key] for key in rows[row] if key <= at]

    (plain,), (shared,) = shares(samples), shares(samples, shares=True)
    assert list(pasts(shared)) == list(pasts(plain))


def test_rows_share_the_prompt_up_to_their_vector_and_rollouts_of_one_vector_all_of_it():
    def packed_tokens(vectors):
        prompt = list(range(1, 25))
        rows = [
            Sample([*prompt, n, n], 24, [16], np.full((1, 1), v, np.float32))
            for n, v in enumerate(vectors)
        ]
        return shares(rows, seq_length=32, shares=True)[0].tokens.numel()

    assert packed_tokens(range(8)) == 16 + 8 * 9
    assert packed_tokens([3] * 8) == 23 + 8 * 2 + 1  # and one to make a multiple of 8


def test_a_seam_between_packed_samples_is_not_a_site():
    left, marker, right, none = 1, 2, 3, np.zeros((0, 1), np.float32)
    sample = Sample([marker, right, 9, left, 9], 2, [], none)
    (batch,) = shares([sample, sample])
    assert batch.tokens[0, 3:6].tolist() == [left, marker, right]
    assert (batch.plan.slots < 0).all()


def test_a_marker_that_the_response_repeats_is_not_injected(tmp_path):
    row = {"prompt": ["<c><INJECT></c> is"], "response": ["<c>ω</c>"]}
    file, sidecar = tmp_path / "data.parquet", tiny_sidecar()
    write_activations(file, [row | {"activation_vector": tiny_vectors(1)}], sidecar)
    (batch,) = shares(Samples(open_activations(file), tiny_tokenizer(), sidecar), seq_length=64)
    is_marker = batch.tokens == sidecar.marker.token_id
    assert batch.plan.slots[is_marker].tolist() == [0, -1]


def test_each_epoch_holds_every_sample_once_in_a_new_order_with_anothers_vector_as_control():
    samples = [Sample([n, 0], 1, [0], np.full((1, 1), n, np.float32)) for n in range(20)]
    rows = [stream(samples, split=Split.valid)[index] for index in range(40)]
    order = [int(row["tokens"][0]) for row in rows]
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20))
    assert order[:20] != order[20:]
    assert all(row["nla_shuffled"] != row["nla_vectors"] for row in rows)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["replace", "add"])
def test_neither_packing_nor_injecting_waits_for_the_gpu(mode):
    hidden = torch.ones(1, 8, 1, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (batch,) = shares([Sample([1, 2, 3], 2, [1], np.full((1, 1), 2, np.float32))])
        injected = batch.plan.apply(hidden, mode)
        injected.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert injected.flatten().tolist() == [1, 2, 1, 1, 1, 1, 1, 1]
