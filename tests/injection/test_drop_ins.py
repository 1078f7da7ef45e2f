import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nla_megatron import InjectionError, inject_at_marked_positions, karvonen_inject_in_residual

M, L, R = 1, 2, 3
both = pytest.mark.parametrize("inject", [inject_at_marked_positions, karvonen_inject_in_residual])


def sites_by_loop(ids):
    return [
        (b, s)
        for b, row in enumerate(ids.tolist())
        for s in range(1, len(row) - 1)
        if row[s - 1 : s + 2] == [L, M, R]
    ]


def inject_by_loop(inject, ids, hidden, vectors):
    out = hidden.clone()
    for site, v in zip(sites_by_loop(ids), vectors, strict=True):
        h = hidden[site]
        add = inject is karvonen_inject_in_residual
        out[site] = h + h.norm() * v / (v.norm() + 1e-9) if add else v
    return out


@st.composite
def streams(draw):
    length = draw(st.integers(1, 12))
    pieces = st.lists(st.sampled_from([[L, M, R], [M], [L], [R], [0]]), min_size=12, max_size=12)
    rows = draw(st.lists(pieces, min_size=1, max_size=3))
    ids = torch.tensor([[token for piece in row for token in piece][:length] for row in rows])
    start = draw(st.integers(0, length))
    return ids, start, draw(st.integers(start, length))


@both
@given(streams())
def test_any_shard_and_its_gradients_equal_a_plain_loop(inject, stream):
    ids, start, end = stream
    torch.manual_seed(0)
    hidden = torch.randn(*ids.shape, 4, dtype=torch.float64, requires_grad=True)
    vectors = torch.randn(len(sites_by_loop(ids)), 4, dtype=torch.float64, requires_grad=True)
    before = hidden.detach().clone()

    ours = inject(ids, hidden[:, start:end], vectors, M, L, R, seq_slice=(start, end))
    theirs = inject_by_loop(inject, ids, hidden, vectors)[:, start:end]

    torch.testing.assert_close(ours, theirs)
    assert torch.equal(hidden, before)
    weights = torch.randn_like(ours)
    gradients = [
        torch.autograd.grad(out, (hidden, vectors), weights, materialize_grads=True)
        for out in (ours, theirs)
    ]
    torch.testing.assert_close(*gradients)


@both
def test_a_site_whose_left_neighbour_ends_the_previous_shard_is_injected_once(inject):
    ids, hidden = torch.tensor([[0, L, M, R]]), torch.ones(1, 2, 2)
    first, second = (inject(ids, hidden, torch.eye(1, 2), M, L, R, (s, s + 2)) for s in (0, 2))
    changed = (torch.cat([first, second], 1) != 1).any(-1)
    assert changed.tolist() == [[False, False, True, False]]


@both
def test_rows_do_not_wrap_and_runs_are_not_sites(inject):
    ids = torch.tensor([[M, R, 0, L], [M, R, L, M], [L, M, M, R]])
    hidden = torch.randn(3, 4, 2)
    assert torch.equal(inject(ids, hidden, torch.empty(0, 2), M, L, R), hidden)


@both
def test_a_wrong_count_gives_both_counts_on_every_shard_and_prints_nothing(inject, capsys):
    ids = torch.tensor([[L, M, R, 0, 0, 0]])
    for start in (0, 3):
        with pytest.raises(InjectionError, match="found 1 injection sites, expected 2"):
            inject(ids, torch.ones(1, 3, 2), torch.ones(2, 2), M, L, R, (start, start + 3))
    assert capsys.readouterr() == ("", "")


@both
@pytest.mark.parametrize(
    ("ids", "hidden", "vectors", "seq_slice"),
    [
        ((3,), (1, 3, 2), (0, 2), None),
        ((1, 3), (3, 1, 2), (0, 2), None),
        ((1, 3), (1, 3), (0, 2), None),
        ((1, 3), (1, 3, 2), (0, 5), None),
        ((1, 3), (1, 3, 2), (2,), None),
        ((1, 3), (1, 3, 2), (0, 2), (0, 2)),
        ((1, 3), (1, 3, 2), (0, 2), (1, 4)),
    ],
)
def test_wrong_shapes_are_value_errors(inject, ids, hidden, vectors, seq_slice):
    tensors = torch.zeros(ids, dtype=torch.long), torch.ones(hidden), torch.ones(vectors)
    with pytest.raises(ValueError, match=r"must be|need|not a part"):
        inject(*tensors, M, L, R, seq_slice)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_norm_of_19000_does_not_overflow_half_precision(dtype):
    hidden = torch.full((1, 3, 4), 9500.0, dtype=dtype)
    vector = torch.tensor([[19000.0, 0, 0, 0]], dtype=dtype)
    out = karvonen_inject_in_residual(torch.tensor([[L, M, R]]), hidden, vector, M, L, R)
    torch.testing.assert_close(out[0, 1], torch.tensor([28500, 9500, 9500, 9500], dtype=dtype))


def test_zero_states_and_zero_vectors_leave_gradients_finite():
    hidden, vector = (torch.zeros(shape, requires_grad=True) for shape in [(1, 3, 2), (1, 2)])
    karvonen_inject_in_residual(torch.tensor([[L, M, R]]), hidden, vector, M, L, R).sum().backward()
    assert torch.equal(hidden.grad, torch.ones(1, 3, 2))
    assert torch.equal(vector.grad, torch.zeros(1, 2))
