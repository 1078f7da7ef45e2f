"""The page as a user works it. Every step waits for what it causes."""

import json

from playwright.sync_api import expect

from tests.explorer.study import NEW_TOKENS, TEXT

PATIENCE_MS = 180_000
ENDLESS = 4000
"""So many new tokens that a test ends before they do."""

expect.set_options(timeout=PATIENCE_MS)


class Tab:
    def __init__(self, context, url):
        self.page, self.errors, self.requests = context.new_page(), [], []
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(url)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def limit(self, tokens=NEW_TOKENS):
        self["[popovertarget]"].click()
        self["#explanation-tokens"].fill(str(tokens))
        self["#continuation-tokens"].fill(str(tokens))
        self.page.keyboard.press("Escape")
        return self

    def read(self, text=TEXT):
        self["#input"].fill(text)
        self["#read"].click()
        self.wait_for_text("#text", text)
        return self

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
        own_text = "nodes => nodes.map(node => node.firstChild.data)"
        return self[f"{selector} .words"].evaluate_all(own_text)

    def shades(self):
        shade = "nodes => nodes.map(node => node.style.getPropertyValue('--shade'))"
        return [float(value) for value in self[".token"].evaluate_all(shade)]

    def steer(self, strength):
        self["#strength"].fill(str(strength))
        self["#steer"].click()
        expect(self["#steered-title"]).to_have_text(f"Steered × {strength}")
        expect(self["#steer"]).to_have_text("Steer")
        return self["#original"].text_content(), self["#steered"].text_content()

    def open(self, content, name="opened.jsonl"):
        if not isinstance(content, bytes):
            content = "".join(f"{json.dumps(record)}\n" for record in content).encode()
        with self.page.expect_file_chooser() as chooser:
            self["#open"].click()
        chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})
        return self

    def save(self, kind, folder):
        with self.page.expect_download() as download:
            self[f"#save-{kind}"].click()
        download.value.save_as(path := folder / download.value.suggested_filename)
        return path
