"""Results of other models, and of an earlier release, are named and never mixed with today's."""

import re

import pytest
from playwright.sync_api import expect

from tests.commands import read_json_lines
from tests.explorer import reference
from tests.explorer.study import CHAT, EDIT, LAYER, NEW_TOKENS
from tests.explorer.tabs import numbers
from tests.promises.releases import unpack


def explanations(api, av, *prefixes, layer=LAYER):
    return [api["by_prefix"][av][str(layer)][prefix] for prefix in prefixes]


def test_a_restart_with_another_verbalizer_is_told_and_nothing_is_mixed(
    tab, new_tab, server, restartable, api, tmp_path
):
    tabs = tab, new_tab(server.url).limit()
    for each in tabs:
        each.read("abcd").click(0)
    restartable.running_with(av="other_av")
    tab.reload()
    for each in tabs:
        expect(each.press("#explain-all")["#message"]).to_contain_text("models have changed")
        expect(each["#changed"]).to_have_text(re.compile(r"are by \S+/av, .* is \S+/other_av\.$"))
        expect(each[".card .origin"]).to_have_text(re.compile(r"^old By \S+/av, at temperature 0"))
        expect(each.click(1)["#count"]).to_have_text("1 of 4 explained")
    assert "other_av" not in tab.save("html", tmp_path).read_text()

    tab.press("#renew").explain_all().drag(0, 1)
    assert tab.wait_for_cards(0, 1) == explanations(api, "other_av", "a", "ab")
    expect(tab["#changes"]).to_be_hidden()
    tab.press("#show-shelf").press("#shelved >> text=Bring back").click(0)
    assert tab.words(".card") == explanations(api, "av", "a") != explanations(api, "other_av", "a")


def test_a_file_of_another_reconstructor_or_block_is_named_and_nothing_is_mixed(
    tab, new_tab, restartable, folder, api, tmp_path
):
    tab.read("abcd").explain_all().click(1).press("#sample").edit(EDIT).steer(2)
    records, [explanation] = tab.saved(tmp_path), explanations(api, "av", "ab")

    def assert_scores_are_by(ar):
        texts = [explanation, EDIT, *tab.words("#samples")]
        wanted = [reference.cosine(folder, text, "ab", ar) for text in texts]
        shown = [".card .cosine", "#edit-score", "#samples li > .note"]
        assert [x for at in shown for x in numbers(tab[at])] == pytest.approx(wanted, abs=6e-4)
        change = tab["#edit-score"].text_content().partition("(")[2].replace("−", "-")
        assert float(change.rstrip(")")) == pytest.approx(wanted[1] - wanted[0], abs=6e-4)

    tab = new_tab(restartable.running_with(ar="other_ar").url).limit().open(records).click(1)
    expect(tab["#changed"]).to_have_text(re.compile(r"scores are by \S+/ar, .* is \S+/other_ar\.$"))
    expect(tab["#edit"]).not_to_be_editable()
    assert_scores_are_by("ar")
    tab.press("#renew")
    assert_scores_are_by("other_ar")
    expect(tab[".trial .why"]).to_have_text(re.compile(r"Its reconstructor was \S+/ar\.$"))

    # A file that names no models is scored afresh, all of it.
    def nameless(value):
        if isinstance(value, dict):
            kept = value.keys() - {"view", "made", "scored_by"}
            return {name: nameless(value[name]) for name in kept}
        return list(map(nameless, value)) if isinstance(value, list) else value

    tab.open(nameless(records)).click(1)
    assert_scores_are_by("other_ar")

    tab = new_tab(restartable.running_with(layer=1).url).limit().open(records).click(1)
    expect(tab["#changed"]).to_have_text(re.compile(r"from block 2 of \S+/base, .* reads block 1"))
    assert_scores_are_by("ar")
    records[0]["view"]["vectors"]["data"] = "opened.jsonl"
    assert tab.saved(tmp_path) == records
    tab.press("#renew").drag(0, 3)
    now, before = (explanations(api, "av", "a", "ab", "abc", "abcd", layer=k) for k in (1, LAYER))
    assert tab.wait_for_cards(0, 1, 2, 3) == now != before


def test_release_0aa81ebs_page_its_tab_and_its_saved_view_all_go_on(
    new_tab, restartable, folder, tmp_path
):
    (release := tmp_path / "release").mkdir()
    tab = new_tab(restartable.running_with(release=unpack("0aa81eb", release)).url)
    expect(tab["#subject"]).to_contain_text("block 2")  # which today's page does not have
    tab["[popovertarget]"].click()
    for name in ("explanation", "continuation"):
        tab[f"#{name}-tokens"].fill(str(NEW_TOKENS))
    tab.page.keyboard.press("Escape")

    def work_in_the_old_page(cell, strength):
        tab["#answer"].click() if cell == 9 else tab["#read"].click()
        expect(tab["#text"]).to_contain_text("assistant")
        expect(tab["#read"]).to_have_text("Read")
        tab.cell(cell).click()
        tab["#sample"].click()
        expect(tab["#samples .note"]).to_have_count(5)
        tab["#edit"].fill(EDIT)
        expect(tab["#edit-score"]).to_contain_text("cosine")
        tab["#after"].select_option("prompt")
        tab["#strength"].fill(str(strength))
        tab["#steer"].click()
        expect(tab["#steered"]).to_have_text(re.compile("."))
        expect(tab["#steer"]).to_have_text("Steer")
        expect(tab["#message"]).to_have_text("")
        assert "Steered toward" in tab.save("html", tmp_path).read_text()
        return read_json_lines(tab.save("jsonl", tmp_path))

    def assert_is_shown(record):
        assert tab.click(record["row"]).words(".card") == [record["explanation"]]
        assert tab.words("#samples") == [sample["explanation"] for sample in record["samples"]]
        assert numbers(tab[".card .cosine"]) == pytest.approx([record["cosine"]], abs=6e-4)
        assert tab["#edit"].input_value() == EDIT
        steering = record["steering"]
        assert tab.pairs() == [pair := (steering["original"], steering["steered"])]
        assert tab.steer(steering["strength"], "prompt") == pair

    tab.write_chat(CHAT)
    saved_by_the_release = work_in_the_old_page(9, 3)
    restartable.running_with()
    saved_by_its_page = work_in_the_old_page(10, 4)
    tab.reload()
    assert_is_shown(saved_by_its_page[10])
    turns = tab.turns()

    tab = new_tab(restartable.running_with().url).limit().open(saved_by_the_release)
    assert_is_shown(saved_by_the_release[9])
    assert tab.turns() == turns
