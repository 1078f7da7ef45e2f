"""Reading, explaining, steering and saving, and who can reach the server."""

import argparse
import contextlib
import functools
import http.server
import re
import socket
import threading
import time

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from nla_megatron import InputError
from nla_megatron.cli import explore
from nla_megatron.data.activations import open_activations
from tests.commands import read_json_lines
from tests.explorer import reference, study
from tests.explorer.study import CHAT, EDIT, NEW_TOKENS, QUESTION, TEXT
from tests.explorer.tabs import ENDLESS, numbers
from tests.serving.servers import TLS, running

KEY, VECTOR = "open sesame", "activation_vector"
MARKUP = '<img src=x onerror="document.title = 1"></p><script>document.title = 1</script>'
ROWS = range(9)
"""Of `TEXT`, in 8 cells: its é is two tokens."""


def column(records, name):
    return [record.get(name) for record in records]


def test_at_temperature_0_the_page_shows_the_python_apis_results(tab, api):
    tab.read().explain_all().drag(0, 7)
    assert tab.wait_for_cards(*ROWS) == api["explanations"]
    assert numbers(tab[".card .score"]) == pytest.approx(api["cosines"], abs=6e-4)
    assert numbers(tab["#figure-fve"]) == pytest.approx([api["fve"]], abs=1e-3)
    expect(tab["#count"]).to_have_text("9 of 9 explained")
    tab["#clear"].click()
    expect(tab["#count"]).to_have_text("0 of 9 explained")
    expect(tab["#legend"]).to_be_hidden()


def test_tokens_are_shaded_as_on_explains_page_with_a_legend(tab, new_tab, folder, written):
    tab.read().explain_all()
    static = new_tab((folder / "text.html").as_uri())
    assert tab.shades() == pytest.approx(static.shades(), abs=0.011)
    best = max(record["cosine"] - record["shuffled_cosine"] for record in written)
    expect(tab["#best"]).to_have_text(f"{best:+.2f}")
    darkest, palest = (f(range(8), key=static.shades().__getitem__) for f in (max, min))
    colour = "node => getComputedStyle(node).backgroundColor"
    dark, pale = (tab.cell(number).evaluate(colour) for number in (darkest, palest))
    assert pale != dark == static[".token"].nth(darkest).evaluate(colour)


def test_a_click_or_the_keyboard_explains_just_those_tokens(tab, api):
    press = tab.read().page.keyboard.press
    tab.cell(2).click()
    assert tab.wait_for_cards(2, 3) == api["explanations"][2:4]
    expect(tab[".card code"]).to_have_text(["part of é", "é"])
    press("ArrowRight")
    assert tab.wait_for_cards(4) == api["explanations"][4:5]
    press("Shift+ArrowRight")
    assert tab.wait_for_cards(4, 5) == api["explanations"][4:6]
    expect(tab["#count"]).to_have_text("4 of 9 explained")
    for key, row in [("Home", 0), ("ArrowDown", 5), ("End", 8)]:
        press(key)
        assert tab.wait_for_cards(row) == [api["explanations"][row]]
    press("Escape")
    expect(tab[".card"]).to_have_count(0)


def test_an_explanation_appears_as_it_is_written(tab):
    tab.limit(ENDLESS).read().cell(0).click()
    expect(tab[".card .writing"]).to_have_text(re.compile(r"\S"))
    [start] = tab.words(".card")
    expect(tab[".card .writing"]).to_have_text(re.compile(f".{{{2 * len(start) + 1}}}", re.DOTALL))
    assert tab.words(".card")[0].startswith(start)


def test_explain_all_shows_progress_leaves_another_tab_alone_and_stops(tab, new_tab, server, api):
    tab.read("A" + "b" * 299).cell(0).click()
    tab.wait_for_cards(0)
    with tab.limit(ENDLESS).page.expect_response("**/explain"):
        tab["#explain-all"].click()
    expect(tab["#progress"]).to_be_visible()
    assert tab["#progress"].evaluate("bar => [bar.value, bar.max]") == [1, 300]

    other = new_tab(server.url).limit().read()
    other.cell(4).click()
    assert other.wait_for_cards(5) == api["explanations"][5:6]
    expect(other[".card .score"]).to_contain_text("cosine")

    tab.page.bring_to_front()
    expect(tab["#explain-all"]).to_have_text("Stop")
    tab["#explain-all"].click()
    expect(tab["#progress"]).to_be_hidden()
    expect(tab["#count"]).to_have_text("1 of 300 explained")
    deadline = time.monotonic() + 120
    while any(process.cpu_percent(0.1) for process in server.processes()):
        assert time.monotonic() < deadline, "the server goes on explaining"


def test_the_model_continues_a_text_and_its_start_keeps_its_explanations(tab, api):
    tab.read().explain_all()["#answer"].click()
    tab.wait_for_text("#text", TEXT + api["continuation"])
    expect(tab["#count"]).to_contain_text("9 of ")
    tab.read("A é, not")
    expect(tab["#count"]).to_have_text("4 of 9 explained")


def test_the_model_answers_a_chat_which_is_read_through_its_template(tab, api):
    tab.write_chat(CHAT).press("#answer")
    asked = reference.TOKENIZER.apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True
    )
    tab.wait_for_text("#text", asked + api["chat_answer"])
    assert tab.turns()[-1] == api["chat_answer"]


def test_a_chat_that_ends_with_a_whole_answer_is_not_answered_again(tab):
    tab.write_chat(chat := [*CHAT, {"role": "assistant", "content": "Yes"}]).press("#read")
    tab.wait_for_text("#text", reference.TOKENIZER.apply_chat_template(chat, tokenize=False))
    expect(tab.press("#answer")["#message"]).to_contain_text("already ends with the model's answer")


def test_samples_differ_and_are_ranked_by_their_own_scores(tab, folder):
    tab.read().click(0).press("#sample")
    expect(tab["#samples li > .note"]).to_have_count(5)
    texts, cosines = tab.words("#samples"), numbers(tab["#samples li > .note"])
    wanted = [reference.cosine(folder, text, TEXT[0]) for text in texts]
    assert cosines == pytest.approx(wanted, abs=6e-4)
    assert cosines == sorted(cosines, reverse=True)
    assert len(set(texts)) > 1


def test_an_edit_is_scored_and_steers_as_hugging_face_with_a_hook(tab, folder, api):
    tab.read().click(6).edit(EDIT)
    assert numbers(tab["#edit-score"]) == pytest.approx([api["edited_cosine"]], abs=6e-4)

    shift = reference.shift_of(folder, api["explanations"][7], EDIT, TEXT[:7])
    for after, prompt, strength in [("token", TEXT[:7], 2), ("prompt", TEXT, -3)]:
        plain, steered, misplaced = (
            reference.continued(folder, prompt, shifts)
            for shifts in ({}, {8: strength * shift}, {7: strength * shift})
        )
        assert tab.steer(strength, after) == (plain, steered)
        assert steered not in (plain, misplaced)

    tab.set(temperature=5)
    original, steered = tab.steer(0)
    assert original == steered != plain


def test_a_search_finds_any_text_in_either_case_and_leads_to_its_token(tab):
    texts = ["a Cat (tabby)", "a dog", "concatenate"]
    tab.open([{"token": "xyz"[i], "explanation": text} for i, text in enumerate(texts)])
    tab["#search"].fill("cat")
    expect(tab[".token.match"]).to_have_text(["x", "z"])
    expect(tab["#matches mark"]).to_have_text(["Cat", "cat"])
    tab["#matches button"].last.click()
    assert tab.wait_for_cards(2) == ["concatenate"]
    tab["#search"].fill("(t")
    expect(tab["#found-count"]).to_have_text("1 match at 1 token")


def test_a_file_of_explains_opens_and_saves_as_it_was_and_can_be_steered(tab, written, tmp_path):
    tab.open(written).wait_until_scored().cell(0).click()
    expect(tab["#steering"]).to_be_visible()
    for saved, record in zip(read_json_lines(tab.save("jsonl", tmp_path)), written, strict=True):
        np.testing.assert_allclose(saved.pop(VECTOR), record.pop(VECTOR), atol=1e-4)
        assert {name: saved[name] for name in record} == pytest.approx(record, abs=1e-4)


def test_a_file_of_several_samples_opens_with_one_record_a_token(tab, folder):
    records = read_json_lines(folder / "samples.jsonl")
    first, *others = (record["explanation"] for record in records[3:6])
    assert tab.open(records).click(1).words(".card") == [first]
    assert sorted(tab.words("#samples")) == sorted(others)
    assert tab["#text"].text_content() == TEXT
    expect(tab["#steer-form"]).to_be_visible()


def test_a_file_of_directions_names_each(tab):
    rows = [(None, 0, 5), ("refusal", -1, None), ("refusal", 1, 5)]
    tab.open([{"name": n, "sign": s, "added_to": a, "explanation": "a"} for n, s, a in rows])
    expect(tab[".token"]).to_have_text(["row 5", "− refusal", "row 5 + refusal"])


@pytest.mark.parametrize("lacking", [(), ("token",)])
def test_a_files_own_vectors_are_used_where_the_model_has_others(tab, written, api, lacking):
    for record, vector in zip(written, column(written, VECTOR)[::-1], strict=True):
        record[VECTOR] = vector
        for name in lacking:
            del record[name]
    tab.open(written)["#clear"].click()
    tab.cell(0).click()
    assert tab.wait_for_cards(0) == api["explanations"][-1:]
    expect(tab["#editing"]).to_be_visible()
    expect(tab["#steering"]).to_be_hidden()
    expect(tab["#file-note"]).to_contain_text("the vectors in opened.jsonl")


def test_a_reload_loses_nothing_and_both_saved_files_hold_the_view(tab, new_tab, api, tmp_path):
    tab.read().explain_all().click(0).press("#sample").edit(EDIT).steer(2)
    shown, shades = tab["aside"].text_content(), tab.shades()
    tab["#input"].fill("not read yet")
    tab.page.reload()
    tab.wait_for_text("aside", shown)
    expect(tab["#input"]).to_have_value("not read yet")
    assert (tab.shades(), tab["#explanation-tokens"].input_value()) == (shades, str(NEW_TOKENS))

    page, lines = (tab.save(kind, tmp_path) for kind in ("html", "jsonl"))
    data = open_activations(lines)  # as `score` reads it
    assert [data.value("explanation", row) for row in ROWS] == api["explanations"]
    tab.read("Else").open(lines.read_bytes()).wait_until_scored().cell(0).click()
    tab.wait_for_text("aside", shown)

    offline = new_tab(page.as_uri())
    assert offline.shades() == shades
    expect(offline["details[open] th"]).to_contain_text([*["Sample"] * 5, "Edited", "Steered"])
    offline[".token"].last.hover()
    expect(offline[".token .panel:visible"]).to_contain_text("Token 8")


def test_text_from_users_and_models_stays_text(tab, new_tab, tmp_path):
    tab.read(MARKUP)
    answer = {"explanation": MARKUP, "status": "complete"}
    steering = dict.fromkeys(["toward", "original", "steered", "prompt_end"], MARKUP)
    extras = {
        "samples": [answer],
        "edit": answer,
        "earlier_edits": [answer],
        "steering": steering | {"strength": 1, "after": "token"},
        "questions": [answer | {"first_row": 0, "question": MARKUP}],
    }
    names = {"view": {"makers": {"av": {"model": MARKUP}}}, "made": {"verbalizer": "av"}}
    tab.open([{"token": MARKUP, **answer, **extras, **names}], name=MARKUP)
    tab.wait_for_text(".token", MARKUP)
    tab.click(0)
    expect(tab["#changes"]).to_contain_text("script>")
    tab["#search"].fill("<img")
    assert tab.wait_for_cards(0) == tab.words("#samples") == tab.words("#answers") == [MARKUP]
    expect(tab["#matches"]).to_contain_text(MARKUP[:40])
    for page in (tab, new_tab(tab.save("html", tmp_path).as_uri())):
        expect(page["body img, body script"]).to_have_count(0)


def test_lines_keep_their_spaces_and_direction_and_joined_letters_their_shape(tab):
    tab.read("a  b\n\nשל\nسلم")
    a, space, _, b, first_break, second_break, shin, lamed, _, *arabic = (
        cell.bounding_box() for cell in tab[".token"].all()
    )
    assert b["x"] - a["x"] == pytest.approx(a["width"] + 2 * space["width"], abs=1)
    assert min(space["width"], first_break["width"], second_break["width"]) > 0
    assert a["y"] < second_break["y"] < shin["y"]
    assert shin["x"] > lamed["x"] > b["x"]
    whole = """text => {
        const pen = document.createElement("canvas").getContext("2d");
        pen.font = getComputedStyle(text).font;
        return pen.measureText("سلم").width;
    }"""
    assert sum(box["width"] for box in arabic) == pytest.approx(tab["#text"].evaluate(whole), abs=2)


def test_the_page_fits_a_narrow_window_and_turns_dark(tab):
    tab.page.set_viewport_size({"width": 360, "height": 640})
    tab.read("unbroken" * 60).cell(0).click()
    tab.wait_for_cards(0)
    expect(tab[".card"]).to_be_in_viewport()
    assert tab["html"].evaluate("page => page.scrollWidth") == 360

    def brightness(part):
        return int(re.search(r"\d+", tab["body"].evaluate(f"b => getComputedStyle(b).{part}"))[0])

    assert brightness("color") < 64 < 192 < brightness("backgroundColor")
    tab.page.emulate_media(color_scheme="dark")
    assert brightness("backgroundColor") < 64 < 192 < brightness("color")


def test_a_bad_text_gets_a_message_and_nothing_is_lost(tab):
    tab.read()
    causes = {
        " \n": "the text is empty",
        "a " * 2048: "4,097 tokens, and the limit is 4,096",
        "a " * 2**17 + "a": "262,145 characters",
    }
    for text, cause in causes.items():
        tab["#input"].fill(text)
        tab["#input"].press("Control+Enter")
        expect(tab["#message"]).to_contain_text(cause)
        assert (tab["#input"].input_value(), tab["#text"].text_content()) == (text, TEXT)


def test_a_bad_file_gets_a_message_that_names_the_place(tab):
    sound = {"token": "a", "explanation": "b"}
    causes = {
        "opened.jsonl is empty": b"\n",
        "opened.jsonl, line 2, column 1: not JSON": b'{"token": "a"}\nwords\n',
        "has no explanations": [{"text": "a"}],
        "row 0: [1, 2] is not an object": [[1, 2], [3, 4]],
        "row 1: cosine: Input should be a valid number": [sound, sound | {"cosine": "high"}],
        "its format_version is 2": [sound | {"format_version": 2}],
        "row 0, view: its format_version is 2": [sound | {"view": {"format_version": 2}}],
        "row 0, view: makers: Input should be": [sound | {"view": {"makers": 1}}],
        "has width 2, but the model's width is 32": [sound | {VECTOR: [1, 2]}],
        "a later sample of a vector whose first is missing": [sound | {"sample": 1}],
        "over 4,096 rows": [sound] * 4097,
    }
    tab.read()
    for cause, content in causes.items():
        expect(tab.open(content)["#message"]).to_contain_text(cause)
    assert tab["#text"].text_content() == TEXT


@contextlib.contextmanager
def another_site(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def test_another_sites_page_cannot_call_the_server(browser, server, tmp_path):
    form = f'<form method="post" action="{server.url}/api/describe"><button>Go</button></form>'
    (tmp_path / "index.html").write_text(form)
    with another_site(tmp_path) as url, browser.new_page() as page:
        page.goto(url)
        page.click("button")
        expect(page.locator("body")).to_contain_text("only this server's own page may call it")
        page.wait_for_load_state()  # Chromium can hang in closing a page that is still arriving


def test_only_its_own_origin_and_names_are_answered(server):
    def status(**headers):
        return httpx.post(f"{server.url}/api/describe", headers=headers, verify=TLS).status_code

    assert status() == status(Origin=server.url) == status(Host="localhost:1") == 200
    assert status(Origin="http://127.0.0.1:1") == status(Origin="null") == 403
    assert status(Host="rebound.example", Origin="http://rebound.example") == 403


def test_a_view_of_another_model_or_of_a_forgotten_file_is_refused(server):
    def reply(route, **body):
        return httpx.post(f"{server.url}/api/{route}", json=body, verify=TLS, timeout=180).json()

    source, claims = reply("read", text="a")["source"], [{"place": 0, "explanation": "a"}]
    for change, cause in [({"subject": "b"}, "another model"), ({"ids": None}, "Open the file")]:
        assert cause in reply("score", source=source | change, claims=claims)["error"]["message"]


def test_an_oracle_behind_a_key_answers_until_its_server_goes(new_tab, folder, api, tmp_path):
    arguments = ["explore", folder / "oracle", *study.oracle_flags(folder), "--nla-fp32"]
    with running(tmp_path, *arguments, env={"NLA_API_KEY": KEY}, cold=False) as server:
        assert httpx.post(f"{server.url}/api/read", verify=TLS).status_code == 401
        tab = new_tab(server.url)
        tab["#key"].fill("wrong")
        tab["#key"].press("Enter")
        expect(tab["#message"]).to_contain_text("not the server's key")
        tab["#key"].fill(KEY)
        tab["#key"].press("Enter")

        tab.limit().read().cell(0).click()
        [explained, *_] = column(read_json_lines(folder / "oracle.jsonl"), "explanation")
        assert tab.wait_for_cards(0) == [explained] == [api["oracle_explanation"]]
        tab.drag(6, 4)
        tab["#question"].fill(QUESTION)
        tab["#question"].press("Enter")
        expect(tab["#answers h2"]).to_have_text(f"Tokens 5 to 7: {QUESTION}")
        expect(tab["#answers .writing"]).to_have_count(0)
        assert tab.words("#answers") == [api["oracle_answer"]]
        expect(tab["#editing"]).to_be_hidden()

        tab.limit(ENDLESS)["#question"].press("Enter")
        expect(tab["#answers .writing"]).to_have_text(re.compile(r"\S"))
        tab.press("#stop-asking")
        expect(tab["#answers .status"]).to_have_text(["unfinished", "cut off"])
        assert tab.words("#answers")[1] == api["oracle_answer"]

        tab.cell(7).click()
        expect(tab[".card .writing"]).to_have_text(re.compile(r"\S"))
    server.assert_stopped_cleanly()
    expect(tab["#message"]).to_contain_text("the server has stopped")
    tab["#input"].fill("kept")
    tab["#read"].click()
    expect(tab["#message"]).to_contain_text("The server does not answer")
    assert (tab["#input"].input_value(), tab["#text"].text_content()) == ("kept", TEXT)


def test_the_command_refuses_before_it_loads_a_model(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        causes = {
            "cannot listen on 127.0.0.1": [folder / "av", f"--port={taken.getsockname()[1]}"],
            "Pass --base-model": [folder / "oracle", "--nla-oracle", "--nla-extract-layer=1"],
            "is not a scan": [folder / "av", "--scan", folder / "av"],
            "is not a reconstructor": [folder / "av", "--reconstructor", folder / "av"],
        }
        for cause, arguments in causes.items():
            explore.add_arguments(parser := argparse.ArgumentParser())
            with pytest.raises(InputError, match=cause):
                explore.run(parser.parse_args(["--port=0", *map(str, arguments)]))
