import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from nla_megatron.data.activations import open_activations
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.errors import InputError

# Exact in bfloat16 and float16, and longer than one batch of the Parquet reader.
VECTORS = (np.arange(900, dtype=np.float32).reshape(300, 3) % 251) - 100
RESPONSES = [f"café\u2028{row}" for row in range(300)]
ROWS = [{"response": r, VECTOR: v} for r, v in zip(RESPONSES, VECTORS.tolist(), strict=True)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def all_vectors(data):
    return np.concatenate([data.vectors(row) for row in range(len(data))])


@pytest.mark.parametrize(
    "kind",
    [
        pa.list_(pa.float32(), 3),
        pa.list_(pa.float16(), 3),
        pa.list_(pa.float64()),
        pa.list_(pa.int32()),
        pa.large_list(pa.float32()),
        pa.fixed_shape_tensor(pa.float32(), [3]),
    ],
    ids=str,
)
def test_every_list_type_in_parquet_reads_as_float32(tmp_path, kind):
    column = pa.FixedSizeListArray.from_arrays(VECTORS.ravel(), 3).cast(kind)
    table = pa.table({VECTOR: column, "response": pa.array(RESPONSES, pa.large_binary())})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=280, compression="zstd")
    data = open_activations(tmp_path / "a.parquet")
    assert (len(data), data.width, data.columns) == (300, 3, (VECTOR, "response"))
    np.testing.assert_array_equal(all_vectors(data), VECTORS, strict=True)
    assert [data.response(row) for row in (299, 0, 257)] == [RESPONSES[r] for r in (299, 0, 257)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", LINES.encode("utf-8-sig")),
        ("utf16.jsonl", LINES.encode("utf-16")),
        ("BLANK-CRLF.JSONL", LINES.replace("\n", "\r\n \r\n").encode()),
        ("unended.jsonl", LINES.rstrip().encode()),
        ("zipped.jsonl.gz", gzip.compress(LINES.encode())),
        ("array.json", json.dumps(ROWS, indent=2, sort_keys=True).encode()),
        ("one-line.json", json.dumps(ROWS).encode()),
        ("row-a-line.json", ("[ " + ",\n".join(map(json.dumps, ROWS)) + " ]").encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    data = open_activations(tmp_path / name)
    np.testing.assert_array_equal(all_vectors(data), VECTORS, strict=True)
    assert [data.response(row) for row in range(300)] == RESPONSES


TENSOR = torch.from_numpy(VECTORS)
BARE = {
    "a.npy": lambda path: np.save(path, VECTORS),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(VECTORS.astype(">f8"))),
    "nested.npy": lambda path: np.save(path, VECTORS.reshape(100, 3, 3)),
    "a.pt": lambda path: torch.save(TENSOR.bfloat16().requires_grad_(), path),
    "list.pt": lambda path: torch.save(list(TENSOR), path),
    "dict.pt": lambda path: torch.save({VECTOR: TENSOR, "layer": 3}, path),
    "old.pt": lambda path: torch.save(TENSOR, path, _use_new_zipfile_serialization=False),
    "a.safetensors": lambda path: save_file({"acts": TENSOR.bfloat16()}, path),
    "a.jsonl": lambda path: path.write_text("\n".join(map(str, VECTORS.tolist()))),
    "nested.jsonl": lambda path: path.write_text("\n".join(map(str, VECTORS[:, None].tolist()))),
    "a.json": lambda path: path.write_text(str(VECTORS.tolist())),
}


@pytest.mark.parametrize("name", BARE)
def test_vectors_alone_read_from_every_container(tmp_path, name):
    BARE[name](tmp_path / name)
    data = open_activations(tmp_path / name)
    np.testing.assert_array_equal(all_vectors(data), VECTORS, strict=True)
    assert data.prompt(0) is None


@pytest.mark.parametrize("name", ["one.npy", "one.json"])
def test_a_file_of_one_vector_is_one_row(tmp_path, name):
    np.save(tmp_path / "one.npy", [1.0, 2.0])
    (tmp_path / "one.json").write_text(json.dumps([1.0, 2.0], indent=1))
    data = open_activations(tmp_path / name)
    assert (len(data), data.vectors(0).tolist()) == (1, [[1, 2]])


def test_a_row_holds_several_vectors_or_none(tmp_path):
    rows = [[[1.0, 2.0], [3.0, 4.0]], None, [], [[5.0, 6.0]]]
    pq.write_table(pa.table({VECTOR: rows}), tmp_path / "a.parquet")
    data = open_activations(tmp_path / "a.parquet")
    assert [data.vectors(row).shape for row in range(4)] == [(2, 2), (0, 2), (0, 2), (1, 2)]
    assert all_vectors(data).tolist() == [[1, 2], [3, 4], [5, 6]]


def test_text_alone_has_no_width(jsonl):
    data = open_activations(jsonl([{"prompt": [{"role": "user", "content": "Hi"}], "n": 3}]))
    assert (data.width, len(data.vectors(0)), data.value("n", 0)) == (None, 0, 3)
    assert data.prompt(0) == [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("5:9", slice(5, 9)),
        (":2", slice(2)),
        ("-3:", slice(-3, None)),
        ("298:999", slice(298, 300)),
    ],
)
def test_a_slice_counts_as_in_python_and_survives_pickling(jsonl, text, rows):
    data = open_activations(f"{jsonl(ROWS)}@[{text}]")
    np.testing.assert_array_equal(all_vectors(data), VECTORS[rows])
    np.testing.assert_array_equal(all_vectors(pickle.loads(pickle.dumps(data))), VECTORS[rows])


def test_shards_read_in_numeric_order_and_errors_name_the_shard(tmp_path):
    for number in (10, 2, 1):
        rows = [[float(number)], [np.nan if number == 10 else 0.0]]
        pq.write_table(pa.table({VECTOR: rows}), tmp_path / f"part-{number}.parquet")
    for other in ("._part-1.parquet", "dataset_info.json", "nla_meta.yaml"):
        (tmp_path / other).touch()
    data = open_activations(f"{tmp_path}@[2:]")
    assert [data.vectors(row).item() for row in range(3)] == [2, 0, 10]
    with pytest.raises(InputError, match=r"part-10\.parquet, row 1: .* not finite"):
        data.vectors(3)


@pytest.mark.parametrize(
    ("vector", "cause"),
    [
        ([1, float("nan")], "value 1 is nan"),
        ([None, 1], "value 0 is nan"),
        ([1e39, 1], "value 0 is inf"),
        ([1, 2, 3], "has 3 values, but the width .* is 2"),
        ([[1, 2], [3]], "lists of one length"),
        ("[1, 2]", "list of numbers"),
        ([True, False], "list of numbers"),
    ],
)
def test_a_bad_vector_spoils_only_its_row(jsonl, vector, cause):
    data = open_activations(jsonl([{VECTOR: v} for v in (vector, [1, 2], [3, 4])]))
    with pytest.raises(InputError, match=f"data.jsonl, row 0: .*{cause}"):
        data.vectors(0)
    assert data.has_bad_vectors().tolist() == [True, False, False]
    assert data.vectors(2).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.parquet", b"version https://git-lfs", "Git LFS pointer"),
        ("a.csv", b"1,2", "unknown format"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", b'{"a": 1}\n\n{"a": ', "line 3, column 6: not JSON"),
        ("a.jsonl", b'{"a": 1, "a": 2}', "line 1: the key 'a' appears twice"),
        ("a.jsonl.gz", gzip.compress(b"{}\n" * 9)[:-9], "cannot read"),
        ("a.npy", b"", "not a whole NumPy array"),
        ("a.pt", b"", "damaged"),
        ("a.pt", b"PK\3\4", "damaged"),
        ("a.safetensors", b"text", "as safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        open_activations(tmp_path / name)


def test_an_unclear_path_is_refused(tmp_path, jsonl):
    path = jsonl(ROWS)
    save_file({"a": TENSOR, "b": TENSOR + 1}, tmp_path / "two.safetensors")
    for unclear, cause in {
        tmp_path / "absent.parquet": "no such file",
        f"{path}@[300:]": "no rows: the file has 300",
        f"{path}@[1-5]": "start:stop",
        tmp_path: r"mixes \.jsonl and \.safetensors",
        tmp_path / "two.safetensors": r"2 entries \(a, b\)",
    }.items():
        with pytest.raises(InputError, match=cause):
            open_activations(unclear)


def test_pickled_objects_are_never_loaded(tmp_path):
    class TouchesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save(TouchesAFile(), tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([TouchesAFile()]))
    for name in ("a.pt", "a.npy"):
        with pytest.raises(InputError, match="never loaded"):
            open_activations(tmp_path / name)
    assert not (tmp_path / "touched").exists()
