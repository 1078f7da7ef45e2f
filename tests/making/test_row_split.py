import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nla_megatron.errors import InputError
from nla_megatron.making.row_split import RowSplit


def split_of(folder, documents, share):
    pq.write_table(pa.table({"doc_id": list(map(str, documents))}), file := folder / "x.parquet")
    split = RowSplit.of(file, unseen_share=share)
    return split.followed, split.unseen, split.rest


def test_each_part_gets_its_share_of_whole_documents(tmp_path):
    documents = [number for number in range(100) for _ in range(3)]
    assert split_of(tmp_path, documents, 0.2) == (range(30), range(30, 90), range(90, 300))
    assert split_of(tmp_path, documents, 0) == (range(30), range(0), range(30, 300))


def test_a_document_with_rows_in_several_places_stays_in_one_part(tmp_path):
    documents = [first + n for first in range(0, 100, 25) for _ in "ab" for n in range(25)]
    assert split_of(tmp_path, documents, 0.1) == (range(50), range(50, 100), range(100, 200))
    assert split_of(tmp_path, documents[:100], 0.1) == (range(50), range(0), range(50, 100))
    with pytest.raises(InputError, match="too few documents to learn from, 25"):
        split_of(tmp_path, documents[:50], 0.1)
