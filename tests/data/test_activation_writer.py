import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from nla_megatron.data import activation_writer as writer
from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.activations import open_activations
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar
from nla_megatron.errors import InputError


def test_batches_become_fixed_size_lists_with_a_sidecar(tmp_path, monkeypatch):
    def batches():
        buffer = torch.empty(2, 50)
        for step in range(5):
            prompt = [{"role": "user", "content": "Hi"}]
            label = f"doc {step}" if step else None
            yield {"prompt": [prompt] * 2, "doc_id": [label] * 2, VECTOR: buffer.fill_(step)}

    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 800)
    path = tmp_path / "a.parquet"
    assert write_activations(path, batches(), Sidecar(extract_layer=3)) == 10
    assert pq.read_metadata(path).num_row_groups == 3
    table = pq.read_table(path)
    assert table[VECTOR].type == pa.list_(pa.float32(), 50)
    assert table[VECTOR].to_pylist() == [[row // 2] * 50 for row in range(10)]
    assert table["doc_id"].to_pylist()[1:3] == [None, "doc 1"]
    sidecar = load_sidecar(path)
    assert (sidecar.d_model, sidecar.row_count, sidecar.extract_layer) == (50, 10, 3)


def test_several_vectors_a_row_come_back(tmp_path):
    vectors = np.arange(24).reshape(2, 3, 4)
    write_activations(tmp_path / "a.parquet", [{VECTOR: vectors}], Sidecar())
    np.testing.assert_array_equal(open_activations(tmp_path / "a.parquet").vectors(1), vectors[1])


@pytest.mark.parametrize(
    ("batches", "cause"),
    [
        ([], "no rows"),
        ([{VECTOR: np.ones((1, 2))}, {VECTOR: np.ones((1, 3))}], r"not \[n, 2\]"),
        ([{VECTOR: np.ones((1, 2))}, {VECTOR: np.ones((1, 2)), "x": [1]}], "needs the columns"),
    ],
)
def test_a_failed_write_leaves_nothing(tmp_path, batches, cause):
    with pytest.raises(InputError, match=cause):
        write_activations(tmp_path / "a.parquet", batches, Sidecar())
    assert not list(tmp_path.iterdir())
