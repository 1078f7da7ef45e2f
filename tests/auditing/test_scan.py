"""`scan`, against Hugging Face's models and templates."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from nla_megatron.data.row_readers import VECTOR
from nla_megatron.errors import InputError
from nla_megatron.prompts.templates import INJECT, Explanation
from tests import launch
from tests.auditing.study import CHATS, LAYER, NEW_TOKENS, TEXTS, TOKENIZER, ids_of, rows_of
from tests.commands import TP_SP_PP, assert_close, read_json_lines, run_all, run_here
from tests.on_ranks import pytest_on_ranks
from tests.reference import block_output, load_reference, spliced_logits
from tests.tiny import AR_TEMPLATE, HEAD, save_tiny_model
from tests.verbalizers import Reference, chat


def of_document(rows, name):
    return [row for row in rows if row["doc_id"] == name]


def column(rows, name):
    return [row[name] for row in rows]


@pytest.fixture(scope="module")
def killed(root, scan):
    """What a SIGKILL left. Its first part is marked, to show that it is not made again."""
    arguments = scan("killed", "texts.txt", "--at=random:4", "--samples=3", "--seed=5")
    python = [sys.executable, "-m", "nla_megatron", *map(str, arguments), "--nla-fp32"]
    first = root / "killed.partial" / "explanations.parquet" / "part-000000.parquet"
    with subprocess.Popen(python, env=launch.environment()) as process:
        while process.poll() is None and not first.exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    table = pq.read_table(first)
    marked = [row | {"status": "kept"} for row in table.to_pylist()]
    pq.write_table(table.from_pylist(marked, table.schema), first)
    shutil.copytree(root / "killed.partial", root / "other.partial")
    return arguments


@pytest.fixture(scope="module")
def four_ranks(root, in_any_layout, killed):
    commands = in_any_layout("-dp") | in_any_layout("-split", *TP_SP_PP)
    del commands["sampled-split"]  # the resumed scan is that one, on two split copies
    commands["killed"] = [*killed, *TP_SP_PP[:2]]
    return run_all(root, 4, commands)


def test_each_token_has_hugging_faces_vector_explanation_and_cosine(root, one_rank):
    rows, verbalizer = rows_of(root / "all"), Reference(root / "av")
    base, ar = load_reference(root / "base"), load_reference(root / "ar")
    for stored in CHATS:
        own, ids = of_document(rows, stored["id"]), ids_of(stored)
        assert column(own, "position") == list(range(len(ids)))
        assert "".join(column(own, "token")) == TOKENIZER.decode(ids)
        vectors = block_output(base, ids, LAYER)
        np.testing.assert_allclose(column(own, VECTOR), vectors, atol=1e-4)
        for row in own[::9]:
            vector = vectors[row["position"]]
            said = verbalizer.text(chat(f"<c>{INJECT}</c> is"), [vector.numpy()], new=NEW_TOKENS)
            assert row["explanation"] == Explanation.of(said, ended=False).text
            prompt = TOKENIZER.encode(AR_TEMPLATE.format(explanation=row["explanation"]))
            cosine = torch.cosine_similarity(HEAD @ block_output(ar, prompt, LAYER)[-1], vector, 0)
            assert row["cosine"] == pytest.approx(cosine.item(), abs=1e-4)
    assert len(set(column(rows, "explanation"))) > 20


def test_ids_and_columns_are_kept_and_each_token_can_be_found_in_its_text(root, one_rank):
    rows = pd.read_parquet(root / "all" / "explanations.parquet")
    kept = rows[["doc_id", "arm", "n", "layer"]].drop_duplicates().astype(object)
    wanted = [[c["id"], c["arm"], c.get("n"), LAYER] for c in CHATS]
    assert kept.where(kept.notna(), None).to_numpy().tolist() == wanted
    for row in rows.merge(pd.read_parquet(root / "all" / "documents.parquet")).itertuples():
        assert row.text[: row.text_end].endswith(row.token)


def test_vectors_are_stored_only_on_request_and_score_reads_them(root, one_rank):
    assert {VECTOR, "cosine"}.isdisjoint(rows_of(root / "sampled")[0])
    assert read_json_lines(root / "rescored.stdout")[0]["rows"] == len(rows_of(root / "all"))


def test_roles_cover_reasoning_tool_calls_and_results(root, one_rank):
    agent = pd.DataFrame(of_document(rows_of(root / "all"), "agent"))
    words = agent.groupby("role")["token"].sum().to_dict()
    assert "Looks up" in words.pop("template")
    calling = 'Hm.sky {"city": "OsloYes.'
    assert words == {"system": "Be brief.", "user": "Rain?", "assistant": calling, "tool": "wet"}
    every_second = agent[agent["role"].isin(["assistant", "tool"])]["position"].tolist()[1::2]
    assert column(of_document(rows_of(root / "roles"), "agent"), "position") == every_second


def test_before_answer_is_the_last_token_of_each_answers_prompt(root, one_rank):
    for stored, turns in zip(CHATS, ([2, 4], [1], [1, 3]), strict=True):
        prompts = (stored | {"messages": stored["messages"][:turn]} for turn in turns)
        wanted = [len(ids_of(prompt, add_generation_prompt=True)) - 1 for prompt in prompts]
        assert column(of_document(rows_of(root / "answers"), stored["id"]), "position") == wanted


def test_entropy_takes_the_tokens_after_which_the_subject_is_least_sure(root, one_rank):
    for stored in CHATS:
        logits = spliced_logits(load_reference(root / "base"), ids_of(stored), LAYER, {})
        wanted = torch.distributions.Categorical(logits=logits).entropy().topk(5).indices
        found = column(of_document(rows_of(root / "unsure"), stored["id"]), "position")
        assert found == sorted(wanted.tolist())


def test_another_subject_or_the_difference_of_two_is_read(root, one_rank):
    base, tuned = (
        np.stack([block_output(load_reference(root / name), ids_of(c), LAYER)[-1] for c in CHATS])
        for name in ("base", "tuned")
    )
    np.testing.assert_allclose(column(rows_of(root / "tuned-scan"), VECTOR), tuned, atol=1e-4)
    np.testing.assert_allclose(column(rows_of(root / "minus"), VECTOR), base - tuned, atol=1e-4)


def test_random_tokens_differ_by_document_and_their_samples_are_independent(root, one_rank):
    rows = pd.read_parquet(root / "sampled" / "explanations.parquet")
    assert rows["sample"].tolist() == [0, 1, 2] * 4 * len(TEXTS)
    assert rows.groupby("doc_id")["position"].agg(frozenset).nunique() > 0.9 * len(TEXTS)
    # All the texts start alike, so these are explanations of one vector.
    same_vector = rows[rows["position"] == 3]["explanation"]
    assert same_vector.nunique() > 0.5 * len(same_vector) > 20


def test_what_is_cut_or_left_out_is_counted_with_its_reason(root, one_rank):
    assert [(r["doc_id"], r["position"]) for r in rows_of(root / "cut")] == [
        ("messy.jsonl:0", 3),
        *(("messy.jsonl:2", position) for position in (3, 7, 11)),
    ]
    [summary] = read_json_lines(root / "cut.stdout")
    assert (summary["documents"], summary["tokens_read"], summary["tokens_unread"]) == (2, 17, 88)
    assert summary == json.loads((root / "cut" / "scan.json").read_text())
    listed = [
        f"{r['reason']}: {r['document']}" for r in read_json_lines(root / "cut/omissions.jsonl")
    ]
    causes = ["blank.*:1", "read only that far.*:2", "line 4", "row 4.*image_url", "every:4.*:5"]
    for cause, line in zip(causes, listed, strict=True):
        assert re.search(cause, line)
        assert re.search(cause, one_rank.stderr)
    assert column(rows_of(root / "skip"), "doc_id") == ["messy.jsonl:0", "messy.jsonl:5"]


def test_it_says_how_long_it_will_take(one_rank):
    assert "1,800 explanations are to be made, of 150 documents" in one_rank.stderr
    assert re.search(r"a second, the rest will take about 0:\d\d:\d\d", one_rank.stderr)


@pytest.mark.parametrize("name", ["unsure-dp", "unsure-split", "sampled-dp"])
def test_any_layout_gives_the_same_rows(root, one_rank, four_ranks, name):
    alone = rows_of(root / name.partition("-")[0])
    for row, wanted in zip(rows_of(root / name), alone, strict=True):
        assert_close(row, wanted, abs=1e-4)


def test_a_killed_scan_goes_on_under_another_layout_to_the_same_rows(root, one_rank, four_ranks):
    resumed, unbroken = rows_of(root / "killed"), rows_of(root / "sampled")
    kept = column(resumed, "status").count("kept")
    assert 0 < kept < len(unbroken)
    assert resumed == [row | {"status": "kept"} for row in unbroken[:kept]] + unbroken[kept:]
    assert re.search("resuming from .* [123] of 4 parts are done", four_ranks.stderr)
    files = [sorted(f.name for f in (root / name).rglob("*")) for name in ("killed", "sampled")]
    assert files[0] == files[1]


def test_an_unfinished_scan_is_neither_mixed_with_another_nor_searched(root, scan, killed):
    with pytest.raises(InputError, match=r"other settings: .*seed was 5 and is now 6"):
        run_here(*scan("other", "texts.txt", "--at=random:4", "--samples=3", "--seed=6"))
    with pytest.raises(InputError, match="is not finished"):
        run_here("search", root / "other", "--regex=a")


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_nla_object_equals_scan_and_the_roles(root, one_rank, ranks, pytestconfig):
    pytest_on_ranks(ranks, Path(__file__).with_name("nla_on_ranks.py"), root, pytestconfig)


@pytest.fixture(scope="module")
def bad_input(root):
    save_tiny_model(root / "wide", "qwen3", hidden_size=64)
    rows = [{"messages": chat("a")}, {"messages": [{"role": "bot", "content": "b"}]}]
    (root / "bad.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bad.jsonl", "bad.jsonl, row 1: .*'bot' is not one of.* pass --skip-bad"),
        ("chats.jsonl --at=random", "all, last, before-answer, random:N"),
        ("chats.jsonl --at=every:0", "with N and K from 1"),
        ("chats.jsonl --roles=bot", "'bot' is not one of"),
        ("chats.jsonl --roles=developer", "nothing to explain. 3 document.* no token for --at all"),
        ("chats.jsonl --at=before-answer --roles=assistant", "is not the assistant's"),
        ("texts.txt --roles=user", "texts.txt:0: it is plain text"),
        ("texts.txt --keep=arm", "plain text, with no column 'arm'"),
        ("chats.jsonl --keep=group", "no document has that column"),
        ("chats.jsonl --keep=Role", "its own column of that name"),
        ("chats.jsonl --samples=2 --temperature=0", "greedy samples are all the same"),
        ("chats.jsonl --samples=0", "must be 1 or more"),
        ("chats.jsonl --max-context=513", "the subject reads 512"),
        ("chats.jsonl --base-model=wide", "64 wide"),
        ("chats.jsonl --minus=base", "is the subject itself"),
        ("chats.jsonl --minus=wide", "cannot be subtracted"),
        ("chats.jsonl --reconstructor=base", "not a reconstructor"),
        ("chats.jsonl --output=base", "already exists"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(root, bad_input, monkeypatch, arguments, cause):
    monkeypatch.chdir(root)
    with pytest.raises(InputError, match=cause):
        run_here("scan", "av", "--output=refused", *arguments.split())
    assert not list(root.glob("refused*"))
