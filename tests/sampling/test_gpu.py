"""What only a GPU shows: graphs, waiting, memory, large offsets and hostile bits."""

import pytest
import torch

from nla_megatron.sampling import sample, top_p_sampling_from_probs

pytestmark = pytest.mark.gpu

FULL = 129_280


def test_offsets_may_pass_two_to_the_31():
    probs = torch.zeros(16_613, FULL, dtype=torch.bfloat16, device="cuda")
    probs[-1, -2] = 1
    assert top_p_sampling_from_probs(probs, 0.9)[-1] == FULL - 2
    assert sample(probs, temperature=0.01, top_k=2, top_p=0.9)[-1] == FULL - 2


@pytest.mark.parametrize("own_generator", [False, True])
def test_graph_replays_draw_what_eager_calls_would(own_generator):
    logits = torch.randn(4, FULL, device="cuda")
    generator = torch.Generator("cuda") if own_generator else torch.cuda.default_generators[0]

    def draw():
        return sample(logits, top_k=5000, top_p=0.9, generator=generator)

    generator.manual_seed(3)
    eager = [draw().tolist() for _ in range(100)]
    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        tokens = draw()
    generator.manual_seed(3)
    replayed = []
    for _ in range(100):
        graph.replay()
        replayed.append(tokens.tolist())
    assert len({tuple(row) for row in replayed}) == 100
    assert replayed == eager


def test_no_call_waits_for_the_gpu():
    logits = torch.randn(4, FULL, device="cuda")
    top_k, top_p = torch.full((4,), 50, device="cuda"), torch.full((4,), 0.9)

    def calls():
        sample(logits, top_k=top_k, top_p=top_p)
        top_p_sampling_from_probs(logits, top_p)

    calls()
    torch.cuda._sleep(2_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    calls()
    assert not busy.query()


def test_scratch_memory_is_under_a_sixteenth_of_the_logits():
    logits = torch.randn(64, FULL, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sample(logits, top_k=50, top_p=0.9)
    assert 0 < torch.cuda.max_memory_allocated() - before < logits.nbytes / 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [8, 300])
def test_arbitrary_bits_give_ids_in_range(dtype, size):
    def bits(*shape, dtype):
        raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8, device="cuda")
        return raw.view(dtype)[..., 0]

    scores = bits(size, 20_016, dtype=dtype)
    scores[1::2].nan_to_num_()
    temperature, top_p = bits(2, size, dtype=torch.float32)
    top_k = bits(size, dtype=torch.int32) >> torch.randint(32, (size,), device="cuda")
    # Every fourth row is ordinary, as few of the others get as far as a second read.
    scores[::4], temperature[::4], top_k[::8] = torch.randn_like(scores[::4]), 1.0, 0
    top_p[::4] = torch.rand_like(top_p[::4]) ** 2
    tokens = sample(scores, temperature=temperature, top_k=top_k, top_p=top_p, vocab_size=20_001)
    assert tokens.min() >= 0 and tokens.max() < 20_001
    tokens = top_p_sampling_from_probs(scores, top_p)
    assert tokens.min() >= 0 and tokens.max() < 20_016


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_refuses_parameters_on_the_host():
    logits = torch.zeros(1, 4, device="cuda")
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(ValueError, match="top_p must be on cuda"),
    ):
        sample(logits, top_p=torch.ones(1))


def test_a_generator_on_another_device_is_refused():
    with pytest.raises(ValueError, match="the generator is on cpu"):
        sample(torch.zeros(1, 4, device="cuda"), generator=torch.Generator())
