"""Corpora as people bring them: tables, chats, compressed shards and datasets' folders."""

import csv
import json

import datasets
import fsspec
import pytest

from nla_megatron.data.chats import read_chat
from nla_megatron.data.corpora import find_corpus
from nla_megatron.data.documents import read_documents
from nla_megatron.errors import InputError

TEXTS = ['She said "no",\nand left.', "NA", "007", "café\t猫"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
README = "# A corpus\n\nIt has many documents.\n"


def texts(path, **options):
    return [document.text for document in read_documents(path, **options)]


def save(path, rows):
    with fsspec.open(path, "wt", compression="infer", encoding="utf-8", newline="") as file:
        if ".json" in path.name:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if ".tsv" in path.name else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


@pytest.mark.parametrize("name", "csv tsv csv.gz json.gz jsonl.zst jsonl.bz2 jsonl.xz".split())
def test_each_format_gives_the_same_texts_and_ids(tmp_path, name):
    path = save(tmp_path / f"a.{name}", [{"id": t, "text": t} for t in TEXTS])
    documents = list(read_documents(path.rename(tmp_path / f"a[1].{name}"), id_column="id"))
    assert [d.text for d in documents] == [d.id for d in documents] == TEXTS


@pytest.mark.parametrize(
    "content",
    ['\ufeffID;Text\r\n1;"a; b, c"\r\n;\r\n', "id\ttext\n1\ta; b, c", 'id, text\n1, "a; b, c"'],
)
def test_a_table_reads_the_same_as_a_spreadsheet_saves_it(tmp_path, content):
    (path := tmp_path / "a.csv").write_bytes(content.encode())
    assert [(d.id, d.text) for d in read_documents(path, id_column="id")] == [("1", "a; b, c")]


def test_a_datasets_folder_gives_its_data_and_not_its_readme(tmp_path):
    wanted = [f"document {number}" for number in range(1000)]
    save(tmp_path / "c4-train.00000-of-01024.json.gz", [{"text": text} for text in wanted])
    (tmp_path / "README.md").write_text(README)
    (tmp_path / "dataset_infos.json").write_text("{}")
    assert texts(tmp_path) == wanted
    said = "c4-train.00000-of-01024.json.gz, and leaving README.md, dataset_infos.json"
    assert str(find_corpus(tmp_path)) == said


def test_among_markdown_files_a_readme_is_a_document(tmp_path):
    for name in ("README.md", "chapter.md"):
        (tmp_path / name).write_text(name)
    (tmp_path / "index.csv").write_text("text\nleft")
    assert texts(tmp_path) == ["README.md", "chapter.md"]


def test_a_readme_alone_is_not_taken_for_the_data_beside_it(tmp_path):
    (tmp_path / "README.md").write_text(README)
    (tmp_path / "shard.tar").touch()
    with pytest.raises(InputError, match="holds no data file"):
        texts(tmp_path)


def test_a_dataset_is_streamed_by_its_config_and_split(tmp_path):
    configs = []
    for config in ("en", "fr"):
        for split in ("train", "test"):
            save(tmp_path / config / f"{split}-0.jsonl.gz", [{"text": f"{config} {split}"}] * 3)
        files = [{"split": split, "path": f"{config}/{split}-*"} for split in ("train", "test")]
        configs.append({"config_name": config, "data_files": files})
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n{README}")
    assert texts(f"{tmp_path}@[:2]", config="fr") == ["fr train"] * 2
    assert texts(tmp_path, config="en", split="test") == ["en test"] * 3
    assert "train-0.jsonl.gz, and leaving test-0.jsonl.gz" in str(find_corpus(tmp_path, "en"))
    with pytest.raises(InputError, match=r"'en', 'fr'"):
        texts(tmp_path)
    with pytest.raises(InputError, match="its splits are train, test"):
        str(find_corpus(tmp_path, "en", "dev"))


def test_what_save_to_disk_wrote_is_read(tmp_path):
    table = datasets.Dataset.from_dict({"text": TEXTS})
    datasets.DatasetDict(train=table, test=table.select([1])).save_to_disk(tmp_path)
    assert texts(tmp_path) == texts(tmp_path / "train") == TEXTS
    assert texts(tmp_path, split="test") == ["NA"]


def test_a_name_that_is_no_path_is_looked_for_on_the_hub(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"no such file or folder.* dataset: .*org/corpus"):
        texts("org/corpus")


def test_a_chat_is_found_in_each_format(tmp_path):
    padded = [message | {"tool_calls": None} for message in CHAT]
    datasets.Dataset.from_list([{"messages": padded}]).to_parquet(tmp_path / "a.parquet")
    save(tmp_path / "a.jsonl", [{"messages": CHAT}, {"messages": []}, {"messages": None}])
    save(tmp_path / "a.csv", [{"messages": json.dumps(CHAT)}])
    for name in ("a.parquet", "a.jsonl", "a.csv"):
        assert [document.chat for document in read_documents(tmp_path / name)] == [CHAT]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("content", [CHAT, {"messages": CHAT}])
def test_a_file_of_one_chat_is_its_messages_or_a_request(tmp_path, content, indent):
    (path := tmp_path / "chat.json").write_text(json.dumps(content, indent=indent))
    assert read_chat(path) == CHAT
