import numpy as np
import pytest
import torch

from nla_megatron.errors import InputError
from nla_megatron.explaining.directions import read_directions
from tests.tiny import WIDTH, tiny_vectors

V = torch.tensor(tiny_vectors(5))


@pytest.fixture
def sae(tmp_path):
    tensors = {"probe": V[:1].bfloat16(), "W_dec": V, "decoder.weight": V.T, "dead": 0 * V[0]}
    torch.save(tensors | {"step": 7}, tmp_path / "sae.pt")
    return str(tmp_path / "sae.pt")


def assert_read(path, names, wanted):
    found = dict(read_directions(path, WIDTH, names))
    assert list(found) == list(wanted)
    np.testing.assert_allclose(list(found.values()), torch.stack([*wanted.values()]), rtol=1e-2)


def test_tensors_their_rows_and_a_linear_layers_columns_are_taken_by_name(sae):
    wanted = {"probe": V[0], "W_dec[3]": V[3], "decoder.weight[2]": V[2]}
    assert_read(sae, list(wanted), wanted)
    assert_read(f"{sae}@[1:3]", ["W_dec"], {"W_dec[1]": V[1], "W_dec[2]": V[2]})


def test_a_table_gives_its_names_and_an_array_its_rows(jsonl, tmp_path):
    rows = [{"name": name, "activation_vector": V[n].tolist()} for n, name in enumerate("ab")]
    assert_read(str(jsonl(rows)), ["b"], {"b": V[1]})
    with pytest.raises(InputError, match="has no 'c'"):
        read_directions(str(jsonl(rows)), WIDTH, ["c"])
    np.save(tmp_path / "steer.npy", V)
    assert_read(f"{tmp_path}/steer.npy@[4:]", None, {"steer[4]": V[4]})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("W_enc", "has no 'W_enc'. It has probe, W_dec"),
        ("W_dec[5]", "has 5 rows"),
        ("dead", "dead: it is zero"),
        ("step", "step in .* is not a tensor"),
    ],
)
def test_a_name_that_is_no_direction_is_refused(sae, name, cause):
    with pytest.raises(InputError, match=cause):
        read_directions(sae, WIDTH, [name])
