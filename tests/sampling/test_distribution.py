"""Support and frequencies against a float64 sort."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nla_megatron.sampling import pipeline, sample, sample_requests, top_p_sampling_from_probs
from tests.sampling import oracle
from tests.sampling.oracle import assert_follows, flat_logits, zipf_logits

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FULL = 129_280

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on inf and NaN


@pytest.fixture
def small_tiles(backend, monkeypatch):
    """Let a short row take every path in the interpreter: many groups, chunks and programs."""
    if backend.interpreted:
        tiling = pipeline.Tiling(chunk=8, line=1, warps=1)
        tuning = pipeline.tune(1, torch.float32)._replace(group=2, scan=tiling._replace(chunk=32))
        tuning = tuning._replace(top_k=tiling, settle=tiling, candidates=4)
        monkeypatch.setattr(pipeline, "tune", lambda *_: tuning)
        monkeypatch.setattr(pipeline, "pipeline_for", pipeline.Pipeline)


@pytest.mark.parametrize(
    "wrong", [{"top_p": 0.8}, {"top_p": 0.6}, {"top_p": 0.7, "temperature": 1.05}]
)
def test_the_statistical_test_catches_a_wrong_sampler(wrong):
    row = zipf_logits(200)
    tokens = sample(row.expand(20_000, -1), **wrong)
    with pytest.raises(AssertionError):
        assert_follows(tokens, oracle.from_logits, row, top_p=0.7)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "options", [{"top_p": 0.3, "temperature": 3.0}, {"top_k": 6, "temperature": 0.5}], ids=str
)
def test_frequencies_match_a_float64_sort(backend, options):
    row = (flat_logits(24) * 2).round() / 2
    assert_follows(sample(backend.repeat(row, 80), **options), oracle.from_logits, row, **options)


@st.composite
def problems(draw):
    width = draw(st.sampled_from([1, 2, 7, 16, 37, 60]))
    if torch.cuda.is_available():
        width = draw(st.sampled_from([width, 1000, 4112]))
    row = flat_logits(width, seed=draw(st.integers(0, 999))) * draw(st.sampled_from([0, 1, 4]))
    row += draw(st.sampled_from([0, -30, 1000]))
    if draw(st.booleans()):
        row = row.round()
    for index in draw(st.lists(st.integers(0, width - 1), max_size=3)):
        row[index] = draw(st.sampled_from([-torch.inf, torch.nan, 0.0, -0.0]))
    options = {
        "temperature": draw(st.sampled_from([1.0, 0.3, 2.5, 0.0])),
        "top_k": draw(st.sampled_from([0, 0, 1, 2, 5, 30, 600, 10**6])),
        "top_p": draw(st.floats(0.015625, 1, width=32)),
    }
    return row, options, draw(st.sampled_from([0, 3, 16]))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=9, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(problem=problems())
def test_any_row_layout_and_settings_match_a_float64_sort(backend, dtype, problem):
    row, options, margin = problem
    row = row.to(dtype)
    size, width = backend.draws(2) // 10 + 2, len(row)
    # The margins and the padding would win every draw if they were read.
    buffer = torch.full((size, width + 3 * margin), 60_000, dtype=row.dtype, device=backend.device)
    buffer[:, margin : margin + width] = row
    per_row = {name: torch.full((size,), value) for name, value in options.items()}
    tokens = sample(buffer[:, margin : width + 2 * margin], vocab_size=width, **per_row)
    assert_follows(tokens, oracle.from_logits, row, **options)


@pytest.mark.usefixtures("small_tiles")
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(dtype=st.sampled_from(DTYPES), problem=problems())
def test_any_probabilities_match_a_float64_sort(backend, dtype, problem):
    row, options, _ = problem
    probs = row.nan_to_num(-1e4, neginf=-1e4).softmax(-1).to(dtype)
    tokens = top_p_sampling_from_probs(backend.repeat(probs, 2)[:2000], options["top_p"])
    assert_follows(tokens, oracle.from_probs, probs, options["top_p"])


@pytest.mark.usefixtures("small_tiles")
def test_a_seeded_token_is_the_same_alone_as_in_a_batch(backend):
    width, size, checked = (60, 6, 6) if backend.device == "cpu" else (FULL, 600, 200)
    logits = torch.randn(size, width, device=backend.device)
    seeds = torch.arange(size, device=backend.device)

    def draw(rows):
        own = seeds[rows]
        return sample_requests(logits[rows], top_p=0.3, seeds=own, positions=own + 7).tolist()

    alone = [draw(slice(row, row + 1))[0] for row in range(checked)]
    assert alone == draw(slice(None))[:checked]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("row", "options"),
    [
        (zipf_logits(FULL), {"top_p": 0.95}),
        (zipf_logits(FULL, torch.bfloat16), {"top_p": 0.95}),
        (zipf_logits(FULL, torch.float16), {"top_p": 0.5, "temperature": 1.3}),
        (zipf_logits(FULL), {"top_p": 0.95, "top_k": 50}),
        ((flat_logits(FULL) - 9).half().float(), {"top_k": 50}),
        (zipf_logits(FULL, torch.bfloat16), {"top_k": 300, "vocab_size": 128_001}),
        (flat_logits(FULL), {}),
        (flat_logits(FULL, torch.bfloat16), {"top_p": 0.95}),
        (flat_logits(FULL, torch.bfloat16), {"top_p": 0.1}),
        (flat_logits(FULL), {"top_p": 0.1, "vocab_size": 128_001}),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_a_million_draws_at_full_vocabulary_match_a_float64_sort(row, options):
    logits = row.cuda().expand(10_000, -1)
    tokens = torch.cat([sample(logits, **options) for _ in range(100)])
    assert_follows(tokens, oracle.from_logits, row, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("top_p", [0.002, 0.1, 0.5, 0.95])
@pytest.mark.parametrize("logits", [zipf_logits, flat_logits])
@pytest.mark.parametrize("ties", [False, True])
def test_a_million_draws_from_probabilities_match_a_float64_sort(ties, logits, top_p):
    probs = (logits(FULL).round() if ties else logits(FULL)).softmax(-1)
    rows = probs.cuda().expand(10_000, -1)
    # In the small batches several programs share a row.
    sizes = [10_000] * 96 + [40] * 1000
    tokens = torch.cat([top_p_sampling_from_probs(rows[:size], top_p) for size in sizes])
    assert_follows(tokens, oracle.from_probs, probs, top_p)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "top_k"), [(FULL, 0), (50_257, 5000), (1_200_000, 40)])
def test_small_batches_match_a_float64_sort(width, top_k):
    row = flat_logits(width)
    logits = row.cuda().expand(32, -1)
    tokens = torch.cat([sample(logits, top_k=top_k, top_p=0.7) for _ in range(2000)])
    assert_follows(tokens, oracle.from_logits, row, top_k=top_k, top_p=0.7)
