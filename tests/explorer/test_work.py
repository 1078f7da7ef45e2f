"""A reader's work is never lost, shown as another text's, or taken for finished when it is not."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.explorer import reference
from tests.explorer.study import CHAT, EDIT, NEW_TOKENS, TEXT
from tests.explorer.tabs import ENDLESS

ANSWERED = [*CHAT, {"role": "assistant", "content": "Yes"}]
ASKED = reference.TOKENIZER.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
WORDS = re.compile(r"\S")

INTERRUPTIONS = {
    "stop": lambda tab, button: tab.press(button),
    "reload": lambda tab, _: tab.reload(),
    "read": lambda tab, _: tab.press("#read").click(1),
}


def worked_on(tab, text="abcd", cell=1):
    """Return all that is shown of a token with an explanation, an edit and a steered pair."""
    tab.read(text).click(cell).edit(EDIT).steer(2, "token")
    return shown(tab)


def shown(tab):
    return tab.words(".card"), tab["#edit"].input_value(), tab.words("#samples"), tab.pairs()


@pytest.mark.parametrize("names_its_input", [True, False])
def test_a_saved_chat_opens_in_the_composer_and_steers_as_it_did(
    tab, new_tab, server, folder, tmp_path, names_its_input
):
    tab.write_chat(ANSWERED).press("#read").click(34).edit(EDIT)
    pair = tab.steer(9, "prompt")
    assert pair[0] == reference.continued(folder, ASKED) != pair[1]
    records = tab.saved(tmp_path)
    if not names_its_input:
        del records[0]["view"]

    other = new_tab(server.url).limit().open(records).click(34)
    assert other.turns() == [turn["content"] for turn in ANSWERED]
    assert other.steer(9, "prompt") == pair
    expect(other[".trial.old"]).to_have_count(0)


def test_a_view_whose_vectors_were_rounded_can_be_steered_if_it_names_the_subject(tab, tmp_path):
    _, _, _, [pair] = worked_on(tab)
    records, draws = tab.saved(tmp_path), np.random.default_rng(0)
    for record in records:
        vector = np.array(record["activation_vector"])
        record["activation_vector"] = (vector * draws.normal(1, 0.1, len(vector))).tolist()
    assert tab.open(records).click(1).steer(2) == pair
    del records[0]["view"]
    expect(tab.open(records).click(1)["#steer-form"]).to_be_hidden()


def test_an_opened_files_work_stays_when_its_text_is_read_or_continued(tab, written, api):
    tab.open(written).click(1).edit(EDIT)
    expect(tab["#input"]).to_have_value(TEXT)
    expect(tab.press("#read")["#count"]).to_have_text("9 of 9 explained")
    tab.press("#answer").wait_for_text("#text", TEXT + api["continuation"])
    assert tab.click(1).words(".card") == api["explanations"][1:2]
    expect(tab["#edit"]).to_have_value(EDIT)
    expect(tab[".card .origin"]).to_contain_text("does not name its verbalizer")
    expect(tab["#show-shelf"]).to_be_hidden()


def test_a_changed_word_clear_and_another_file_can_each_be_undone(tab, written):
    worked_on(tab)
    work = shown(tab.press("#sample"))
    for lose in (lambda: tab.read("Zbcd"), lambda: tab.press("#clear"), lambda: tab.open(written)):
        lose()
        expect(tab[".trial, #samples li"]).to_have_count(0)
        assert shown(tab.press("#undo")) == work
        assert tab["#text"].text_content() == tab["#input"].input_value() == "abcd"


def test_work_that_is_set_aside_outlasts_a_reload_and_is_forgotten_only_after_a_question(tab):
    work = worked_on(tab)
    later = worked_on(tab, "Zbcd")
    tab.reload().press("#show-shelf")
    expect(tab["#shelved li"]).to_contain_text(["abcd3 results"])
    tab.press("#shelved >> text=Forget")  # a question that nobody answers is declined
    assert shown(tab.press("#shelved >> text=Bring back")) == work != later
    assert shown(tab.press("#undo")) == later
    tab.page.once("dialog", lambda question: question.accept())
    tab.press("#show-shelf").press("#shelved >> text=Forget")
    expect(tab["#show-shelf"]).to_be_hidden()


def test_more_work_than_a_tab_stores_is_told_and_a_reload_asks_first(tab):
    """Either file fits, but not both: the one that is shown is kept."""
    for token in "ab":
        tab.open([{"explanation": token * 200_000}] * 15)
    expect(tab["#message"]).to_contain_text("more work than the browser keeps")
    with tab.page.expect_event("dialog") as asked:
        tab.page.evaluate("setTimeout(() => location.reload())")
    assert asked.value.type == "beforeunload"
    with tab.page.expect_event("load"):
        asked.value.accept()
    assert tab.settle().click(0).words(".card") == ["b" * 200_000]


def test_an_unread_text_a_removed_turn_and_a_replaced_edit_can_be_had_back(tab, written):
    tab["#input"].fill("not read yet")
    expect(tab.open(written).press("#undo")["#input"]).to_have_value("not read yet")
    tab.write_chat(CHAT).press(".turn button >> nth=0")
    assert (tab.turns(), tab.press("#undo").turns()) == (["Hi"], ["Be brief", "Hi"])

    tab.click(1).edit(EDIT).press("#revert").edit("a cat").press("#earlier-edits button")
    assert (tab["#edit"].input_value(), tab.words("#earlier-edits")) == (EDIT, ["a cat"])


def test_a_pair_says_what_made_it_once_the_edit_or_the_text_has_changed(tab, new_tab, tmp_path):
    worked_on(tab)
    tab.steer(2, "prompt")
    expect(tab[".trial .why"]).to_have_count(0)
    tab.read("abXd").click(1)
    expect(tab[".trial .prompt"]).to_have_text(["abcd", "ab"])
    expect(tab[".trial .why"]).to_have_text(["old The prompt has changed since."])
    tab.edit("a cat")
    expect(tab[".trial .why"]).to_contain_text(["The edit has changed since."] * 2)
    expect(tab[".trial .toward"]).to_have_text([EDIT] * 2)

    saved = new_tab(tab.save("html", tmp_path).as_uri())
    expect(saved["td:has(.pair)"]).to_contain_text(["The prompt has changed", "The edit has"])
    tab.open(tab.saved(tmp_path)).read("abcd").click(1).edit(EDIT)
    expect(tab[".trial"]).to_have_count(2)
    expect(tab[".trial .why"]).to_have_count(0)


def test_a_pair_is_old_once_a_turn_of_its_prompt_has_changed(tab):
    tab.write_chat(ANSWERED).press("#read").click(9).edit(EDIT).steer(2, "prompt")
    tab[".turn textarea"].nth(2).fill("No")
    expect(tab.press("#read").click(9)[".trial:not(.old)"]).to_have_count(1)
    tab[".turn textarea"].nth(1).fill("Ho")
    expect(tab.press("#read").click(9)[".trial .why"]).to_contain_text("The prompt has changed")


@pytest.mark.parametrize("how", INTERRUPTIONS)
def test_what_is_interrupted_is_marked_and_the_last_good_result_stays(tab, tmp_path, how):
    _, _, _, [pair] = worked_on(tab)
    tab.limit(ENDLESS)["#steer"].click()
    expect(tab[".original .writing"]).to_have_text(WORDS)
    INTERRUPTIONS[how](tab, "#steer")
    expect(tab[".trial .status"]).to_have_text(["unfinished"] * 2 + ["cut off"] * 2)
    assert tab.pairs()[1] == pair

    tab["#sample"].click()
    expect(tab["#samples .writing"]).to_have_count(5)
    INTERRUPTIONS[how](tab, "#sample")
    expect(tab["#samples .status"]).to_have_text(["unfinished"] * 5)
    expect(tab["#sample, #steer"]).to_have_text(["Sample 5", "Steer"])

    record = tab.saved(tmp_path)[1]
    assert record["steering"]["steered_status"] == "unfinished"
    assert [(s["status"], "cosine" in s) for s in record["samples"]] == [("unfinished", False)] * 5


@pytest.mark.parametrize("how", ["stop", "reload"])
def test_an_interrupted_answer_is_marked_and_read_with_no_end_token(tab, how):
    tab.limit(ENDLESS).write_chat(CHAT)["#answer"].click()
    expect(tab[".turn textarea"].nth(2)).to_have_value(WORDS)
    INTERRUPTIONS[how](tab, "#answer")
    expect(tab[".turn .status:visible"]).to_have_text("unfinished")
    tab[".turn textarea"].nth(2).fill("Ye")  # it may have run on past the limit on a text
    tab.press("#read").wait_for_text("#text", f"{ASKED}Ye")


def test_an_answer_that_the_limit_cut_off_is_marked_and_can_be_continued(tab, folder, tmp_path):
    first = reference.continued(folder, ASKED)
    tab.write_chat(CHAT).press("#answer").wait_for_text("#text", ASKED + first)
    tab.open(tab.saved(tmp_path))
    expect(tab[".turn .status:visible"]).to_have_text("cut off")
    expect(tab["#answer"]).to_have_text("Let the model continue")
    whole = first + reference.continued(folder, ASKED + first)
    tab.press("#answer").wait_for_text("#text", ASKED + whole)
    assert len(whole) > len(first)
    assert tab.turns()[2:] == [whole]


def test_a_setting_over_its_limit_gets_a_message_and_no_part_of_it_is_used(tab, tmp_path):
    tab["#show-settings"].click()
    tab["#explanation-tokens"].select_text()
    tab.page.keyboard.type("5000")
    expect(tab["#message"]).to_contain_text(f"from 1 to 4096. It is still {NEW_TOKENS}.")
    tab.page.keyboard.press("Escape")
    [record] = tab.read("a").click(0).saved(tmp_path)
    assert record["made"]["max_new_tokens"] == NEW_TOKENS
    expect(tab["#explanation-tokens"]).to_have_value(str(NEW_TOKENS))
