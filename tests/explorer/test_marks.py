"""What the page says to believe, and whether a newcomer can read it."""

import re

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from tests.explorer import reference
from tests.explorer.study import CLAIMS, STORY, TEXT
from tests.explorer.tabs import numbers

FAMILY, FLAG = "👨‍👩‍👧", "🇫🇷"
NARROW = {"width": 390, "height": 700}


def story(explanation, length=None, **more):
    """A file of `STORY`, or of its start, whose last token has this explanation."""
    records = [{"token": token, "n_raw_tokens": at + 2} for at, token in enumerate(STORY[:length])]
    records[-1] |= {"explanation": explanation, **more}
    return records


def test_the_marks_are_those_that_evaluate_computes(tab, folder, api):
    [row, *_] = pq.read_table(folder / "evaluated" / "rows.parquet").to_pylist()
    assert (row["text"], row["explanation"].startswith(CLAIMS)) == (STORY, True)
    tab.open(story(row["explanation"])).click(-1)

    assert tab.words(".card") == [row["explanation"]]
    for verdict in ("supported", "predicted", "unsupported"):
        wanted = [detail["text"] for detail in row["details"] if detail["verdict"] == verdict]
        assert wanted
        assert sorted(tab[f".card .{verdict}"].all_text_contents()) == sorted(wanted)
        assert sorted(tab[f"#findings .{verdict}"].all_text_contents()) == sorted(wanted)
    assert sorted(tab[".card .unsupported"].all_text_contents()) == ["1923", "New York"]

    def cosine(prefix=""):
        return 1 - row[f"{prefix}mse"] / 2

    assert numbers(tab[".card .cosine"]) == pytest.approx([cosine()], abs=6e-4)
    assert numbers(tab[".card .quote"]) == pytest.approx([cosine("quote_")], abs=6e-4)
    assert cosine("quote_") == pytest.approx(
        reference.cosine(folder, row["quote"], STORY), abs=1e-4
    )
    adds = [cosine() - cosine(f"without_sentence_{number}_") for number in (1, 2, 3)]
    assert numbers(tab["#sentences .adds"]) == pytest.approx(adds, abs=6e-4)
    assert adds != pytest.approx(adds[1:] + adds[:1], abs=0.01)
    verdict = "better" if cosine() > cosine("quote_") else "no better"
    expect(tab["#findings"]).to_contain_text(f"It scores {verdict} than a quote")


def test_a_quote_ends_in_the_sign_for_white_space_that_the_labels_had(new_tab, restartable, folder):
    tab = new_tab(restartable.running_with(ar="other_ar").url).limit()
    tab.open(story("A cat", length=len("A tower "))).click(-1)
    signed, plain = (
        reference.cosine(folder, quote, "A tower ", "other_ar") for quote in ("ower _", "ower")
    )
    assert signed != pytest.approx(plain, abs=2e-3)
    expect(tab[".card .quote"]).to_be_visible()
    assert numbers(tab[".card .quote"]) == pytest.approx([signed], abs=6e-4)


def test_a_saved_page_has_the_marks_that_the_live_one_shows(tab, new_tab, folder, tmp_path):
    [row, *_] = pq.read_table(folder / "evaluated" / "rows.parquet").to_pylist()
    samples = [{"explanation": "It stands in New York since 1923."}, {"explanation": "No."}]
    tab.open(story(row["explanation"], samples=samples)).click(-1)
    saved = new_tab(tab.save("html", tmp_path).as_uri())
    for verdict in ("supported", "predicted", "unsupported"):
        wanted = [detail["text"] for detail in row["details"] if detail["verdict"] == verdict]
        assert sorted(saved[f".panel .{verdict}"].all_text_contents()) == sorted(wanted)
    assert numbers(saved[".panel .quote"]) == numbers(tab[".card .quote"])
    assert numbers(saved[".panel .adds"]) == numbers(tab["#sentences .adds"])
    expect(saved[".panel .shared"]).to_have_text([f"in {n} of 2 samples" for n in (0, 1, 0)])
    style = "node => getComputedStyle(node).textDecorationStyle"
    assert saved["details[open] .unsupported"].first.evaluate(style) == "wavy"
    expect(saved["#believing"]).not_to_contain_text("only the words")


def test_a_long_saved_page_says_which_marks_it_lacks(tab, new_tab, tmp_path):
    records = [record | {"explanation": "About <b>x</b> in Paris."} for record in story("")]
    records[-1]["samples"] = [{"explanation": "Paris"}]
    saved = new_tab(tab.open(records).save("html", tmp_path).as_uri())
    before = STORY.index("Paris") + len("Paris") - 1
    expect(saved[".panel .unsupported"]).to_have_count(before)
    expect(saved[".panel .supported"]).to_have_count(len(STORY) - before)
    expect(saved[".panel .quote"]).to_have_count(1)
    expect(saved[".words b, .sentence b"]).to_have_count(0)
    expect(saved["#believing"]).to_contain_text(f"For {len(STORY) - 1} of {len(STORY)}")


def test_each_claim_counts_the_finished_samples_that_share_it(tab):
    samples = [
        {"explanation": "A tower in Paris, which opened long ago."},
        {"explanation": "Paris has a tower. It opened in 1889."},
        {"explanation": "A tower in Rome."},
        {"explanation": "It opened in 1923.", "status": "unfinished"},
    ]
    tab.open(story("A tower in Paris. It opened in 1923.", samples=samples)).click(-1)
    expect(tab["#sentences .shared"]).to_have_text(["2 of 3", "0 of 3"])
    expect(tab[".alone .words"]).to_have_text(["It opened in 1923."])
    expect(tab.press("#sample")["#sentences .shared"]).to_have_text(["2 of 8", "0 of 8"])


def test_a_detail_counts_only_if_it_comes_before_the_token(tab):
    records = story("About Paris.")
    records[2]["explanation"] = "About Paris."
    expect(tab.open(records).click(2)[".card .unsupported"]).to_have_text("Paris")
    expect(tab.click(-1)[".card .supported"]).to_have_text("Paris")


def test_a_row_with_no_text_is_not_accused_of_inventing(tab):
    tab.open([{"explanation": "About Paris."}]).click(0)
    expect(tab["#findings"]).to_contain_text("cannot be looked up")
    expect(tab[".card .unsupported"]).to_have_count(0)


def test_the_first_token_is_flagged_and_left_out_of_the_figures(tab):
    tab.write_chat([{"role": "user", "content": "Hi"}]).press("#read").click(0)
    expect(tab[".card .flag"]).to_contain_text("This is the first token")
    [first] = numbers(tab[".card .cosine"])
    expect(tab.click(1)[".card .flag"]).to_be_hidden()
    assert numbers(tab["#figure-cosine"]) == numbers(tab[".card .cosine"]) != [first]


def test_the_first_click_gives_no_figure_that_needs_a_second(tab, new_tab, tmp_path):
    tab.read().click(0)
    expect(tab[".card .cosine"]).to_be_visible()
    expect(tab[".card .shuffled, .token.scored"]).to_have_count(0)
    expect(tab["#legend"]).to_have_text(re.compile("^Explain another token"), use_inner_text=True)
    expect(new_tab(tab.save("html", tmp_path).as_uri())[".ramp, .scored"]).to_have_count(0)
    expect(tab.click(1)["#colours"]).to_contain_text("The stronger a token's colour")
    expect(tab["#figures dd"]).to_contain_text(["back into a vector", "chance", "variance"])


def test_an_empty_page_names_the_models_and_offers_an_example(tab):
    names = r"Verbalizer \S+/av reads block 2 of \S+/base · reconstructor \S+/ar$"
    expect(tab["#models"]).to_have_text(re.compile(names))
    expect(tab.press("#example")["#text"]).to_contain_text("The Eiffel Tower")
    expect(tab["#welcome"]).to_be_hidden()


def test_a_search_takes_whole_words_on_request_and_counts_samples_beside_the_box(tab):
    records = [{"token": token, "explanation": "another"} for token in "xyz"]
    records[1]["samples"] = [{"explanation": "Her cat"}, {"explanation": "of her."}]
    records[2]["explanation"] = "héher, 她her她"
    tab.open(records)["#search"].fill("her")
    expect(tab["#found-count"]).to_have_text("5 matches at 3 tokens")
    tab["#whole-words"].check()
    expect(tab["#found-count"]).to_have_text("3 matches at 2 tokens")
    expect(tab["#matches button"]).to_have_text(
        ["yHer catsample", "yof her.sample", "zhéher, 她her她"]
    )
    box, count = (tab[part].bounding_box() for part in ("#search", "#found-count"))
    assert box["y"] <= count["y"] < box["y"] + box["height"]


def test_a_page_saved_after_open_names_its_models_and_fits_a_phone(tab, new_tab, written, tmp_path):
    def page_of(records):
        saved = new_tab(tab.open(records).save("html", tmp_path).as_uri())
        saved.page.set_viewport_size(NARROW)
        return saved

    tab.read().explain_all().click(1).edit("a dog").steer(2)
    saved = page_of(tab.saved(tmp_path))
    names = [r"block 2 of \S+/base,", r"^Verbalizer: \S+/av$", r"^Reconstructor: \S+/ar$"]
    expect(saved["body > .note"]).to_contain_text(list(map(re.compile, names)))
    saved["details"].evaluate_all("all => all.forEach(each => each.open = true)")
    assert saved["html"].evaluate("page => page.scrollWidth") == NARROW["width"]
    widths = saved["table .words"].evaluate_all("all => all.map(each => each.offsetWidth)")
    assert min(widths) > 300
    expect(page_of(written)["body > .note"]).to_contain_text(["Verbalizer: not recorded"])


@pytest.mark.parametrize("emoji", [FAMILY, FLAG, "👍🏽"])
def test_a_click_on_a_compound_emoji_selects_all_its_tokens(tab, emoji):
    tab.read(f"a{emoji}{FLAG}b")
    assert tab[".token"].all_text_contents() == ["a", emoji, FLAG, "b"]
    tab.click(1).wait_for_cards(*range(1, 1 + len(emoji.encode())))


def test_a_drag_in_a_narrow_window_goes_on_under_the_panel(tab):
    tab.page.set_viewport_size(NARROW)
    tab.read(TEXT[0] + "\nb" * 8).click(0)
    panel, mouse = tab["aside"].bounding_box(), tab.page.mouse
    boxes = {n: tab.cell(n).bounding_box() for n in range(0, 17, 2)}
    last = max(n for n, box in boxes.items() if box["y"] + 10 < NARROW["height"])
    assert boxes[last]["y"] > panel["y"]
    mouse.move(boxes[0]["x"] + 3, boxes[0]["y"] + 8)
    mouse.down()
    tab.settle()
    mouse.move(boxes[last]["x"] + 3, boxes[last]["y"] + 8, steps=4)
    mouse.up()
    tab.wait_for_cards(*range(last + 1))
