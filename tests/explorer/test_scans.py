"""A scan opens as a list of transcripts, and a hit at its token."""

import json
import re
import shutil

import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.commands import read_json_lines
from tests.explorer import reference
from tests.explorer.study import CHAT, EDIT, PATTERN
from tests.explorer.tabs import numbers


@pytest.fixture
def tab(new_tab, restartable):
    return new_tab(restartable.running_with(scan="scan").url).limit().settle()


@pytest.fixture
def hits(folder):
    return read_json_lines(folder / "hits.jsonl")


def said_at(folder, doc_index, position):
    rows = pd.read_parquet(folder / "scan" / "explanations.parquet")
    return rows.query("doc_index == @doc_index and position == @position")["explanation"].tolist()


def listed_hits(tab):
    while tab["#more-transcripts"].is_visible():
        tab.press("#more-transcripts")
    return tab[".hit"].evaluate_all(
        "all => all.map(hit => [hit.closest('li').querySelector('.name').textContent, hit.title])"
    )


def test_every_transcript_is_listed_and_browsing_them_sets_only_new_work_aside(tab):
    expect(tab["#scan-title"]).to_contain_text("54 transcripts")
    expect(tab.press("#more-transcripts")["#transcripts .name"]).to_have_text(
        [*(f"text {number}" for number in range(52)), "chat", "chat"]
    )
    expect(tab["#transcripts li"].first).to_contain_text("kind: <b>plain</b>")
    for number in (0, 53, 51):
        tab.press(f"#transcripts .name >> nth={number}")
    assert tab["#text"].text_content() == tab["#input"].input_value() == "No 51"
    expect(tab["#show-shelf"]).to_be_hidden()
    tab.press("#explain-all").press("#transcripts .name >> nth=0").press("#undo")
    expect(tab["#count"]).to_have_text("5 of 5 explained")


def test_a_pattern_and_a_file_of_hits_list_what_search_found(tab, hits):
    tokens = dict.fromkeys((hit["doc_id"], f"Token {hit['position']}") for hit in hits)
    assert 10 < len(tokens) < 2 * 54
    tab["#pattern"].fill(PATTERN)
    assert listed_hits(tab.press("#find-form button")) == list(map(list, tokens))
    tab["#pattern"].fill("(")
    expect(tab.press("#find-form button")["#message"]).to_contain_text("RE2")
    assert listed_hits(tab.open(hits, "hits.jsonl")) == list(map(list, tokens))
    expect(tab["#listed"]).to_contain_text("with a hit in hits.jsonl")


def test_a_hit_opens_at_its_token_ready_to_sample_and_steer(tab, folder, hits):
    chat = [*CHAT, {"role": "assistant", "content": "No, never"}]
    text = reference.TOKENIZER.apply_chat_template(chat, tokenize=False)
    hit = [hit for hit in hits if hit["doc_id"] == "chat"][-1]
    first, *others = said = said_at(folder, 53, position := hit["position"])
    assert hit["explanation"] in said  # so it is in the second of the two chats with that id

    tab.open([hit]).press(".hit")
    assert (tab["#text"].text_content(), tab.turns()) == (text, [t["content"] for t in chat])
    assert tab.wait_for_cards(position) == [first]
    assert sorted(tab.words("#samples")) == sorted(others)
    expect(tab[".card .origin"]).to_have_text(re.compile(r"^From a scan by \S+/av, at temp"))
    before = reference.TOKENIZER.decode(reference.ids_of(text)[: position + 1])
    wanted = reference.cosine(folder, first, before)
    assert numbers(tab[".card .cosine"]) == pytest.approx([wanted], abs=6e-4)

    expect(tab.press("#sample")["#samples li"]).to_have_count(7)
    shifts = {position: 3 * reference.shift_of(folder, first, EDIT, before)}
    pair = tuple(reference.continued(folder, before, each) for each in ({}, shifts))
    assert tab.edit(EDIT).steer(3, "token") == pair


def test_a_hit_at_a_token_that_is_not_shown_is_not_put_at_its_neighbour(tab, hits):
    hit = next(hit for hit in hits if hit["position"] == 0)
    expect(tab.open([hit]).press(".hit")["#message"]).to_contain_text("at <s>, which the tokenizer")
    expect(tab[".card"]).to_have_count(0)


def test_a_hit_of_another_scan_is_refused(tab, hits):
    for change in ({"doc_id": "other"}, {"explanation": "other"}):
        tab.open([hits[0] | change]).press(".hit")
        expect(tab["#message"]).to_contain_text("Is it from another scan?")


def test_a_scan_that_recorded_no_ids_is_known_by_its_models_names(new_tab, restartable, folder):
    summary = shutil.copytree(folder / "scan", folder / "first scan") / "scan.json"
    older = {key: x for key, x in json.loads(summary.read_text()).items() if key != "makers"}
    summary.write_text(json.dumps(older))
    tab = new_tab(restartable.running_with(scan="first scan").url).limit().settle()
    tab.press("#transcripts .name >> nth=0").press("#explain-all")
    expect(tab["#count"]).to_have_text("4 of 4 explained")
    expect(tab["#changes"]).to_be_hidden()


def test_a_scan_by_other_models_is_named_and_can_only_be_read(new_tab, restartable, folder, hits):
    tab = new_tab(restartable.running_with(av="other_av", layer=1, scan="scan").url)
    hit = next(hit for hit in hits if hit["position"] > 0)
    tab.settle().open([hit]).press(".hit")
    changes = [r"from block 2 of \S+/base, .* block 1", r"by \S+/av, .* is \S+/other_av"]
    expect(tab["#changed li"]).to_have_text(list(map(re.compile, changes)))
    number = int(hit["doc_id"].removeprefix("text "))
    assert tab.words(".card") == said_at(folder, number, hit["position"])[:1]
    expect(tab["#sample"]).to_be_hidden()

    tab = new_tab(restartable.running_with().url).settle()
    expect(tab.open(hits)["#message"]).to_contain_text("start the server with --scan")
