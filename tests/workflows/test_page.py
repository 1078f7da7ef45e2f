from html.parser import HTMLParser

import pytest

from nla_megatron.workflows.page import write_page

MARKUP = [
    "<script>document.title = 1</script>",
    '"><img src="x.png">',
    "</span></div></td></style><!--",
    "{{ 6 * 7 }} {% raw %} &amp; ω 猫",
]


class Page(HTMLParser):
    """The elements of a page, with their attributes, and its runs of text."""

    def __init__(self, folder, records, caption="caption"):
        super().__init__()
        self.elements, self.texts = [], []
        records = [{"row": row} | record for row, record in enumerate(records)]
        write_page(records, caption, folder / "page.html")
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
    return [{"token": text, "explanation": text, "cosine": c, "mse": 2 - 2 * c} for c in cosines]


@pytest.mark.parametrize("text", MARKUP)
def test_model_and_user_text_stays_text(tmp_path, text):
    page = Page(tmp_path, scored(0.5, text=text), caption=text)
    assert page.elements == Page(tmp_path, scored(0.5)).elements
    # The caption, the token three times and its explanation twice.
    assert page.texts.count(text) == 6


def test_the_page_loads_and_runs_nothing(tmp_path):
    page = Page(tmp_path, scored(0.1, 0.9))
    assert not [tag for tag, a in page.elements if tag == "script" or {"src", "href"} & set(a)]
    assert "url(" not in page.source
    assert "default-src 'none'" in page.source


def test_shade_follows_the_score_and_one_outlier_does_not_flatten_it(tmp_path):
    page = Page(tmp_path, scored(-0.9, *[0.8] * 8, 0.85, 0.9))
    assert page.shades() == [0] * 9 + [0.5, 1]


def test_an_unscored_page_says_so_and_shades_nothing(tmp_path):
    page = Page(tmp_path, [{"token": "cat", "explanation": "an animal"}])
    assert page.shades() == []
    assert "an animal" in page.texts
    assert "Not scored" in page.source
