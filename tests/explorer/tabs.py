"""The page as a user works it. Every step waits for what it causes."""

import json
import re

from playwright.sync_api import expect

from tests.commands import read_json_lines
from tests.explorer.study import NEW_TOKENS, TEXT

PATIENCE_MS = 180_000
ENDLESS = 4000
"""So many new tokens that a test ends before they do."""

_TWO_FRAMES = "async () => { for (const _ of [1, 2]) await new Promise(requestAnimationFrame) }"

expect.set_options(timeout=PATIENCE_MS)


def numbers(locator):
    """Return the first figure in each of its texts."""
    texts = (text.replace("−", "-") for text in locator.all_text_contents())
    return [float(re.search(r"-?\d\.\d+", text)[0]) for text in texts]


class Tab:
    def __init__(self, context, url):
        self.page, self.errors, self.requests = context.new_page(), [], []
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(url)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def settle(self):
        """Wait until the page has drawn what it was asked for, and has no work left."""
        self.page.bring_to_front()  # a tab behind another draws about once a second
        self.page.evaluate(_TWO_FRAMES)
        self.page.wait_for_function(
            '() => document.querySelector("main").dataset.working === "false"'
        )
        return self

    def press(self, selector):
        self[selector].click()
        return self.settle()

    def reload(self):
        self.page.reload()
        return self.settle()

    def set(self, **settings):
        self["#show-settings"].click()
        for name, value in settings.items():
            self[f"#{name.replace('_', '-')}"].fill(str(value))
        self.page.keyboard.press("Escape")
        return self

    def limit(self, tokens=NEW_TOKENS):
        return self.set(explanation_tokens=tokens, continuation_tokens=tokens)

    def read(self, text=TEXT):
        self["#input"].fill(text)
        self["#read"].click()
        self.wait_for_text("#text", text)
        return self.settle()

    def write_chat(self, chat):
        self["#as-chat"].check()
        for number, turn in enumerate(chat):
            if number:
                self["#add-turn"].click()
            self[".turn select"].nth(number).select_option(turn["role"])
            self[".turn textarea"].nth(number).fill(turn["content"])
        return self

    def turns(self):
        return self[".turn textarea"].evaluate_all("boxes => boxes.map(box => box.value)")

    def click(self, number):
        self.cell(number).click()
        return self.settle()

    def edit(self, text):
        self["#edit"].fill(text)
        self.settle()
        expect(self["#edit-score"]).to_contain_text("cosine")
        return self.settle()

    def cell(self, number):
        return self["#text .token"].nth(number)

    def drag(self, first, last):
        self.cell(first).hover()
        self.page.mouse.down()
        self.cell(last).hover()
        self.page.mouse.up()

    def explain_all(self):
        self["#explain-all"].click()
        return self.wait_until_scored()

    def wait_until_scored(self):
        expect(self["#explain-all"]).to_be_disabled()
        expect(self["#text .token:not(.scored)"]).to_have_count(0)
        expect(self["#legend"]).to_have_attribute("aria-busy", "false")
        return self

    def wait_for_text(self, selector, text):
        """Exactly: Playwright's own comparison evens out white space."""
        is_shown = "([selector, text]) => document.querySelector(selector)?.textContent === text"
        self.page.wait_for_function(is_shown, arg=[selector, text])

    def wait_for_cards(self, *rows):
        """Return the explanations of these rows, once just they are shown and finished."""
        expect(self[".card button"]).to_contain_text([f" {row} " for row in rows])
        expect(self[".card"]).to_have_count(len(rows))
        expect(self[".card .writing"]).to_have_count(0)
        return self.words(".card")

    def words(self, selector):
        """The explanations there, without the marks of their status."""
        return self[f"{selector} .said"].all_text_contents()

    def shades(self):
        shade = "nodes => nodes.map(node => node.style.getPropertyValue('--shade'))"
        return [float(value) for value in self[".token"].evaluate_all(shade)]

    def steer(self, strength, after=None):
        """Return the new pair."""
        self["#strength"].fill(str(strength))
        if after:
            self["#after"].select_option(after)
        count = self[".trial"].count()
        self.press("#steer")
        expect(self[".trial"]).to_have_count(count + 1)
        return self.pairs()[0]

    def pairs(self):
        """The selected token's, the latest first."""
        return list(zip(self.words(".original"), self.words(".steered"), strict=True))

    def open(self, content, name="opened.jsonl"):
        if not isinstance(content, bytes):
            content = "".join(f"{json.dumps(record)}\n" for record in content).encode()
        with self.page.expect_file_chooser() as chooser:
            self["#open"].click()
        chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})
        return self.settle()

    def saved(self, folder):
        return read_json_lines(self.save("jsonl", folder))

    def save(self, kind, folder):
        with self.page.expect_download() as download:
            self[f"#save-{kind}"].click()
        download.value.save_as(path := folder / download.value.suggested_filename)
        return path
