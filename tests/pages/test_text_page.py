from html.parser import HTMLParser

import pytest

from nla_megatron.pages.text_page import cells_of, write_page
from nla_megatron.results.records import counts_of

MARKUP = [
    "<script>document.title = 1</script>",
    '"><img src="x.png">',
    "</span></div></td></style><!--",
    "{{ 6 * 7 }} {% raw %} &amp; ω 猫",
]


class Page(HTMLParser):
    """The elements of a page, with their attributes, and its runs of text."""

    def __init__(self, folder, records, model="model"):
        super().__init__()
        self.elements, self.texts = [], []
        records = [{"row": row, "status": "complete"} | r for row, r in enumerate(records)]
        summary = counts_of(record["status"] for record in records) | {
            "vectors": {"model": model, "layer": 7},
            "verbalizer": {"model": "av", "temperature": 0.25},
        }
        if "cosine" in records[0]:
            summary |= {"cosine": 0.8, "shuffled_cosine": 0.5, "fve": 0.3, "shuffled_fve": -0.4}
        write_page(records, summary, folder / "page.html")
        self.source = (folder / "page.html").read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def shades(self):
        styles = [a["style"] for _, a in self.elements if "style" in a]
        return [float(style.removeprefix("--shade:")) for style in styles]


def scored(*cosines, text="word"):
    known = {"token": text, "explanation": text, "shuffled_cosine": 0.5}
    return [known | {"cosine": c, "mse": 2 - 2 * c} for c in cosines]


@pytest.mark.parametrize("text", MARKUP)
def test_model_and_user_text_stays_text(tmp_path, text):
    page = Page(tmp_path, scored(0.5, text=text), model=text)
    assert page.elements == Page(tmp_path, scored(0.5)).elements
    # The model twice, the token three times and its explanation twice.
    assert page.texts.count(text) == 7


def test_the_page_loads_and_runs_nothing(tmp_path):
    page = Page(tmp_path, scored(0.1, 0.9))
    assert not [tag for tag, a in page.elements if tag == "script" or {"src", "href"} & set(a)]
    assert "url(" not in page.source
    assert "default-src 'none'" in page.source


def test_shade_starts_at_the_shuffled_baseline_so_no_outlier_flattens_it(tmp_path):
    page = Page(tmp_path, scored(-0.9, 0.5, 0.7, 0.9))
    assert page.shades() == [0, 0, 0.5, 1]
    assert "cosine 0.700 (shuffled: 0.500)" in page.source
    assert "fve 0.300 (shuffled: -0.400)" in page.source


def test_the_page_names_its_settings_and_marks_what_was_cut_off(tmp_path):
    page = Page(tmp_path, [*scored(0.6), scored(0.7)[0] | {"status": "cut_off"}])
    assert {"av", "7", "0.25"} <= set(page.texts)
    assert page.texts.count("cut off") == 2
    assert "2 rows, 1 cut off, 0 empty" in page.source


def cells(*tokens):
    found = cells_of([{"token": token} for token in tokens])
    return [(cell.text, cell.indices, cell.names) for cell in found]


def test_tokens_that_take_no_room_share_a_cell_and_each_has_a_name():
    assert cells(" a", "", "", "猫", " ", "\n\t") == [
        (" a", [0], ["a"]),
        ("猫", [1, 2, 3], ["part of 猫", "part of 猫", "猫"]),
        (" ", [4], ["␣"]),
        ("\n\t", [5], ["↵⇥"]),
    ]
    accent = "\N{COMBINING ACUTE ACCENT}"
    assert [cell[:2] for cell in cells("e", "", accent, "")] == [(f"e{accent}", [0, 1, 2, 3])]


def test_a_glyph_of_several_characters_is_one_cell_but_a_token_that_goes_past_it_is_not():
    joiner = "\N{ZERO WIDTH JOINER}"
    tokens = ["🇫", "🇷", "🇩", "🇪", "👩", joiner, "👧", "👍", "🏽 yes"]
    assert [cell[1] for cell in cells(*tokens)] == [[0, 1], [2, 3], [4, 5, 6], [7], [8]]


def test_a_lone_token_has_no_baseline_and_so_no_shade(tmp_path):
    page = Page(tmp_path, [scored(0.99)[0] | {"shuffled_cosine": float("nan")}])
    assert page.shades() == []
    assert "cosine 0.990" in page.source
    assert "no others to be compared with" in page.source


def test_an_unscored_page_says_so_and_shades_nothing(tmp_path):
    page = Page(tmp_path, [{"token": "cat", "explanation": "an animal"}])
    assert page.shades() == []
    assert "an animal" in page.texts
    assert "Not scored" in page.source
