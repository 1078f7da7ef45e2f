import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nla_megatron.data.documents import Document, read_documents
from nla_megatron.errors import InputError

TEXT = "Un café.\nTwo.\n\nThree.\n"


def texts(path, **options):
    return [document.text for document in read_documents(path, **options)]


@pytest.mark.parametrize(
    "content",
    [TEXT.encode(), TEXT.encode("utf-16"), f"\ufeff\n{TEXT}\n".replace("\n", " \r\n").encode()],
    ids=["clean", "utf-16", "bom, crlf and spaces"],
)
def test_plain_text_splits_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "a.txt").write_bytes(content)
    assert texts(path) == ["Un café.", "Two.", "Three."]
    assert texts(path, unit="paragraph") == ["Un café.\nTwo.", "Three."]
    assert texts(path, unit="file") == [TEXT.strip()]
    assert list(read_documents(f"{path}@[2:3]")) == [Document("a.txt:2", "Three.")]


def test_labels_and_ids_come_from_the_named_columns(tmp_path, jsonl):
    rows = [{"body": "A", "n": 1.0, "y": "x"}, {"body": None, "n": None, "y": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (jsonl(rows), tmp_path / "a.parquet"):
        documents = read_documents(path, text_column="body", label_column="y", id_column="n")
        assert list(documents) == [Document("1", "A", "x")]


def test_documents_of_different_shards_have_different_ids(tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("Same.")
    assert [document.id for document in read_documents(tmp_path)] == ["a.txt:0", "b.txt:0"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"body": "A"}', "row 0: there is no column 'text'. It has body"),
        ("a.jsonl", b'{"text": "A", "y": 1}\n{"text": "B", "y": ""}', "row 1: y is empty"),
        ("a.jsonl", b'{"text": ["A"], "y": 1}', "text must be text"),
        ("a.jsonl", b'{"text": "\\ud83d", "y": 1}', "not valid Unicode"),
        ("a.jsonl", b"\n", "holds no text"),
        ("a.txt", b"A", "plain text, with no column 'y'"),
        ("a.csv", b"text,y", "holds no text"),
        ("a.csv", b"A report\ntext,y\nA,1", "the header has only ..A report"),
        ("a.csv", b"text,y\nA, B,1", "line 2: it has 3 cells"),
        ("a.csv", b'text,y\n"A,1\nB,2', "line 3: unexpected end of data"),
        ("a.csv", b"text,y,text\nA,1,B", "two columns are named 'text'"),
        (
            "a.jsonl",
            b'{"messages": [{"who": "human", "said": "A"}]}',
            "row 0: messages: a chat is",
        ),
        ("a.jsonl", b'{"messages": [{"role": "bot", "content": "A"}]}', "the role 'bot' is not"),
        ("a.jsonl.zst", b"A", "cannot read"),
    ],
)
def test_bad_documents_are_refused_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        texts(tmp_path / name, label_column="y")
