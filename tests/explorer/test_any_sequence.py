"""Whatever a reader does, each result is what its record says made it, and none is lost.

After each step, all that the tab holds is made again from that record alone: explanations by the
Python API, and scores and steered pairs by Hugging Face.
"""

import functools
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.explorer import reference
from tests.explorer.study import LAYERS, RECONSTRUCTORS, TEXTS, VERBALIZERS
from tests.explorer.tabs import ENDLESS

STEPS = {"read": 4, "click": 5, "edit": 4, "steer": 4, "stop": 2, "reload": 2, "restart": 2}
STEPS |= {"save": 2, "open": 2, "clear": 1, "bring_back": 1, "renew": 1}
"""How often each comes in a sequence, in random order."""

HELD = """async () => {
    const { state, shelf } = await import("./static/state.js");
    return JSON.parse(JSON.stringify([state, ...shelf.entries]));
}"""


@functools.cache
def pair_of(folder, text, prompt, original, edited, strength, ar, layer):
    shift = strength * reference.shift_of(folder, original, edited, text, ar, layer)
    return [reference.continued(folder, prompt, s, layer) for s in ({}, {len(text): shift})]


class Reader:
    def __init__(self, tab, restartable, folder, api, tmp_path, draws):
        self.tab, self.restartable, self.draws = tab, restartable, draws
        self.folder, self.api, self.tmp_path = folder, api, tmp_path
        self.files, self.made = [], set()

    def read(self):
        self.tab.read(self.draws.choice(TEXTS))

    def click(self):
        self.tab.click(self.draws.randrange(4))

    def edit(self):
        if self.tab["#changes"].is_visible():
            self.renew()
        self.click()
        if self.tab["#revert"].is_visible():
            self.tab.press("#revert")
        self.tab.edit(f"edit {self.draws.randrange(1000)}")

    def steer(self):
        self._have_an_edit()
        self.tab.steer(self.draws.choice([-2, 3]), self.draws.choice(["token", "prompt"]))

    def stop(self):
        self._have_an_edit()
        self.tab.limit(ENDLESS)["#steer"].click()
        expect(self.tab[".original .writing"]).to_have_text(re.compile(r"\S"))
        self.draws.choice([self.reload, self.read, lambda: self.tab.press("#steer")])()
        self.tab.limit()

    def reload(self):
        self.tab.reload()

    def restart(self):
        """With one thing changed. The tab learns of it by a reload, or by its next request."""
        choice, options = list(self.restartable.choice), (VERBALIZERS, RECONSTRUCTORS, LAYERS)
        part = self.draws.randrange(len(options))
        choice[part] = next(other for other in options[part] if other != choice[part])
        self.restartable.running_with(*choice)
        if self.draws.random() < 0.5:
            self.reload()
        else:
            expect(self.tab.press("#read")["#message"]).to_contain_text("models have changed")

    def save(self):
        records, (state, *_) = self.tab.saved(self.tmp_path), self._held()
        results = self._results_in(records, records[0]["view"]["makers"])
        assert results == self._results_in(state["view"]["records"], state["view"]["makers"])
        self.files.append((records, results))

    def open(self):
        if not self.files:
            self.save()
        records, results = self.draws.choice(self.files)
        self.tab.open(records)
        state, *_ = self._held()
        assert self._results_in(state["view"]["records"], state["view"]["makers"]) == results
        assert self.tab["#input"].input_value() == "".join(r["token"] for r in records)

    def clear(self):
        if self.tab["#clear"].is_visible():
            self.tab.press("#clear")

    def bring_back(self):
        if self.tab["#show-shelf"].is_visible():
            number = self.draws.randrange(self.tab["#shelved li"].count())
            self.tab.press("#show-shelf").press(f"#shelved >> text=Bring back >> nth={number}")

    def renew(self):
        if self.tab["#renew"].is_visible():
            self.tab.press("#renew")

    def check(self):
        state, *shelved = self._held()
        views = [entry["view"] for entry in (state, *shelved) if entry["view"]]
        found = [self._results_in(view["records"], view["makers"]) for view in views]
        held = set().union(*found)
        assert self.made <= held
        self.made = held

        av, ar, layer, *_ = self.restartable.choice
        models = {model for _, _, used, _ in found[0] for model in used}
        is_old = models - {av, ar} or views[0]["models"]["vectors"]["layer"] != layer
        assert self.tab["#changes"].is_visible() == bool(is_old)
        assert all(len(models & set(role)) <= 1 for role in (VERBALIZERS, RECONSTRUCTORS))
        if state["selection"]:
            record = views[0]["records"][state["selection"]["head"]]
            assert self.tab.words(".card") == [record.get("explanation", "")]
            assert self.tab.pairs() == [(t["original"], t["steered"]) for t in trials_of(record)]
            text = self.tab["#text"].text_content()
            edit = record.get("edit", record).get("explanation")
            marked = self.tab[".trial"].evaluate_all(
                "all => all.map(t => !!t.querySelector('.why'))"
            )
            for trial, is_marked in zip(trials_of(record), marked, strict=True):
                is_current = trial["toward"] == edit and (
                    trial["after"] == "token" or trial["prompt_end"] == text
                )
                is_current &= name_of(views[0]["makers"][trial["made"]["reconstructor"]]) == ar
                assert is_marked != is_current

    def _have_an_edit(self):
        if not (self.tab["#steer"].is_visible() and self.tab["#steer"].is_enabled()):
            self.edit()

    def _held(self):
        return self.tab.settle().page.evaluate(HELD)

    def _results_in(self, records, makers):
        """Check each result. Return its kind, text, models if they close a view, and words."""
        results, text = set(), ""
        for record in records:
            text += record["token"]
            if "explanation" not in record:
                continue
            made, explanation = record["made"], record["explanation"]
            av, layer = name_of(makers[made["verbalizer"]]), int(made["subject"].rpartition("-")[2])
            assert explanation == self.api["by_prefix"][av][str(layer)][text]
            results.add(("explanation", text, (av,), explanation))
            for answer in filter(
                None, [record, record.get("edit"), *record.get("earlier_edits", [])]
            ):
                ar, words = name_of(makers[answer["scored_by"]]), answer["explanation"]
                wanted = reference.cosine(self.folder, words, text, ar, layer)
                assert answer["cosine"] == pytest.approx(wanted, abs=1e-4)
                results.add(("score", text, (ar,), words))
            for trial in trials_of(record):
                ar = name_of(makers[trial["made"]["reconstructor"]])
                change = (explanation, trial["toward"], trial["strength"])
                pair = [trial["original"], trial["steered"]]
                if trial["made"]["max_new_tokens"] == ENDLESS:
                    assert trial["steered_status"] == "unfinished"
                else:
                    prompt = trial["prompt_end"]
                    assert prompt.startswith(text)
                    assert pair == pair_of(self.folder, text, prompt, *change, ar, layer)
                results.add(("pair", text, (), (trial["made"]["seed"], *pair)))
        return results


def name_of(model):
    return Path(model["model"]).name


def trials_of(record):
    """The latest first."""
    return [*filter(None, [record.get("steering")]), *record.get("earlier_steering", [])[::-1]]


@pytest.mark.parametrize("seed", range(2))
def test_no_sequence_of_steps_loses_a_result_or_shows_it_as_anothers(
    tab, restartable, folder, api, tmp_path, seed
):
    draws = random.Random(seed)
    reader = Reader(tab.read(TEXTS[0]), restartable, folder, api, tmp_path, draws)
    for step in draws.sample(list(Counter(STEPS).elements()), sum(STEPS.values())):
        print(step)  # a failure shows the steps that led to it
        getattr(reader, step)()
        reader.check()
    assert {kind for kind, *_ in reader.made} == {"explanation", "score", "pair"}
