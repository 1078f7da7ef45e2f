"""Run by test_scan.py, once its scans are made."""

import functools
import html
import re

import pandas as pd
import pytest
import torch

from nla_megatron import NLA, InputError
from tests import hub, launch
from tests.auditing.study import CHATS, NEW_TOKENS, TEXTS
from tests.on_ranks import one_rank_only, shared_folder
from tests.verbalizers import chat

ROOT = shared_folder()
GREEDY = {"temperature": 0, "max_new_tokens": NEW_TOKENS}


@functools.cache
def nla():
    return NLA(ROOT / "av", ROOT / "ar", dtype=torch.float32)


def test_its_rows_are_the_roles_own_results():
    rows = (reading := nla().read(CHATS[1]["messages"], **GREEDY)).to_pandas()
    read = nla().extractor.extract(CHATS[1]["messages"])
    explanations = nla().verbalizer.explain(read.vectors, **GREEDY)
    assert (rows["token"].tolist(), rows["explanation"].tolist()) == (read.tokens, explanations)
    cosines = nla().reconstructor.score(explanations, read.vectors).cosine
    torch.testing.assert_close(torch.tensor(rows["cosine"].to_numpy()), cosines)
    torch.testing.assert_close(reading.vectors, read.vectors)


def test_many_chats_give_scans_rows():
    found = nla().read(CHATS, **GREEDY).to_pandas()
    scanned = pd.read_parquet(ROOT / "all" / "explanations.parquet")
    assert found["doc_id"].unique().tolist() == ["0", "1", "2"]
    same = found.columns.drop("doc_id")
    pd.testing.assert_frame_equal(found[same], scanned[same], atol=1e-4)


def test_a_data_frame_or_its_column_is_read_as_its_rows(tmp_path):
    def read(texts):
        return nla().read(texts, at="last", **GREEDY).to_pandas()

    pd.DataFrame(CHATS).to_parquet(tmp_path / "chats.parquet")
    frame = pd.read_parquet(tmp_path / "chats.parquet")
    assert read(frame).equals(read(CHATS))
    assert read(frame["messages"]).equals(read([row["messages"] for row in CHATS]))
    assert read(pd.DataFrame({"text": TEXTS[:2]})).equals(read(TEXTS[:2]))


def test_a_seed_gives_scans_tokens_and_samples_and_no_seed_gives_new_ones():
    def read(**seed):
        options = {"at": "random:4", "samples": 3, "max_new_tokens": NEW_TOKENS}
        rows = nla().read(pd.Series(TEXTS[:5]), **options, **seed).to_pandas()
        return rows[["position", "explanation"]]

    scanned = pd.read_parquet(ROOT / "sampled" / "explanations.parquet")
    assert read(seed=5).equals(scanned[["position", "explanation"]][:60])
    assert not read().equals(read())


def test_a_notebook_gets_pages_in_which_text_stays_text():
    texts = ["<script>1</script>", chat("Hi"), "c", "d"]
    reading = nla().read(texts, at="last", samples=2, max_new_tokens=2)
    shown = reading._repr_html_()
    pages = list(map(html.unescape, re.findall(r'<iframe sandbox [^>]*srcdoc="([^"]*)"', shown)))
    assert (len(pages), "And 1 more documents" in shown) == (3, True)
    assert "<script" not in shown + pages[0]
    assert [pages[0].count(mark) for mark in ('class="token scored"', "<th>Sample</th>")] == [1, 1]
    assert len(reading) == len(repr(reading).splitlines()) - 1 == 8


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ([], {}, "no text to read"),
        (["a", " "], {}, "document 1 is empty"),
        (["a", "b" * 513], {}, "document 1: it has 513 tokens"),
        ([[{"role": "user"}]], {}, "document 0: .*text in `content`"),
        ([1, 2], {}, "document 0: a text or a chat"),
        ("a", {"roles": "user"}, "document 0: it is plain text"),
        (chat("a"), {"roles": ["tool"]}, "no token for all of tool"),
        ("a", {"at": "entropy:1"}, "generates=True"),
        ("a", {"samples": 2, "temperature": 0}, "all the same"),
    ],
)
def test_a_mistake_is_named(texts, options, cause):
    with pytest.raises(InputError, match=cause):
        nla().read(texts, **options)


@one_rank_only
def test_a_pair_that_is_shared_as_its_page_says_opens_by_name(tmp_path):
    page = (launch.ROOT / "docs" / "sharing.md").read_text("utf-8")
    [code], names = re.findall(r"(?s)```python\n(.*?)```", page), {}
    with hub.serving(ROOT / "hub", tmp_path) as served:
        exec(code.replace('/ar")', '/ar", dtype=torch.float32)'), {"torch": torch}, names)
    assert {"av/nla_meta.yaml", "ar/value_head.safetensors"} <= set(served.sent)
    wanted = nla().read("The Eiffel Tower is in Paris.", at="last", temperature=0)
    pd.testing.assert_frame_equal(names["reading"].to_pandas(), wanted.to_pandas(), atol=1e-4)


def test_closing_it_closes_its_roles():
    with nla() as pair:
        verbalizer = pair.verbalizer
    for call in (lambda: verbalizer.explain(torch.ones(32)), lambda: pair.read("a")):
        with pytest.raises(InputError, match="is closed"):
            call()
