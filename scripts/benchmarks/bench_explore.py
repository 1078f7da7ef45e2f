"""How soon `explore` answers on one GPU, at Qwen2.5-7B's shape with random weights.

The command runs in a process of its own, and gets the requests that its page makes.
With --browser, Chromium times the page itself, on a text whose every token is explained.
"""

import argparse
import contextlib
import json
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import torch
from processes import machine, serving, stopwatch
from weightless import QWEN_7B, TINY, save_models_without_weights, words


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=500, help="of the text")
    parser.add_argument("--new-tokens", type=int, default=128, help="of each explanation")
    parser.add_argument("--repeats", type=int, default=5, help="the median is reported")
    parser.add_argument("--tiny", action="store_true", help="a small shape, to try this script")
    parser.add_argument("--browser", action="store_true", help="time the page, not the server")
    args, flags = parser.parse_known_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU")

    shape = QWEN_7B | (TINY if args.tiny else {})
    with tempfile.TemporaryDirectory() as folder, exploring(Path(folder), shape, flags) as client:
        # At temperature 0, random weights could repeat one explanation, which is scored once.
        page = Page(client, {"temperature": 1, "max_new_tokens": args.new_tokens})
        if args.browser:
            file = page.explained_file(words(args.tokens), args.new_tokens)
            runs = measure_in_browser(str(client.base_url), file, args.repeats)
        else:
            runs = [measure(page, words(args.tokens)) for _ in range(args.repeats)]

    print(f"{machine()}, {args.tokens} tokens, {args.new_tokens} for each")
    print(f"{'seconds':44}{'median':>8}{'first':>8}{'worst':>8}")
    for name in runs[0]:
        times = [run[name] for run in runs]
        print(f"{name:44}{statistics.median(times):8.3f}{times[0]:8.3f}{max(times):8.3f}")


def measure(page: "Page", text: str) -> dict[str, float]:
    with stopwatch() as reading:
        view = page.read(text)
    click = page.first_words(view)
    with stopwatch() as explaining:
        claims = page.explain_all(view)
    with stopwatch() as scoring:
        page.score(view, claims)
    with ThreadPoolExecutor(1) as other_tab:
        busy = other_tab.submit(page.explain_all, view)
        time.sleep(explaining[0] / 4)
        busy_click = page.first_words(view)
        busy.result()
    return {
        "click to first words": click,
        "  while another tab explains all": busy_click,
        "read, explain and score a text": sum(reading + explaining + scoring),
        "  read": reading[0],
        "  explain": explaining[0],
        "  score": scoring[0],
    }


def measure_in_browser(url: str, file: bytes, repeats: int) -> list[dict[str, float]]:
    """Each time runs from the action until the page shows its result."""
    from playwright.sync_api import sync_playwright

    records = list(map(json.loads, file.splitlines()))
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tab.set_default_timeout(0)

        def until(condition: str) -> None:
            tab.wait_for_function(f"() => {condition}")
            tab.evaluate("new Promise(requestAnimationFrame)")  # by when it is drawn

        def until_said(row: int) -> None:
            words = json.dumps(records[row]["explanation"])
            until(f'document.querySelector(".card .said")?.textContent === {words}')

        is_idle = 'document.querySelector("main").dataset.working === "false"'
        is_scored = f'document.querySelectorAll(".token.scored").length === {len(records)}'
        tab.goto(url)
        until(is_idle)
        tab.set_input_files("#file", {"name": "a.jsonl", "mimeType": "text/plain", "buffer": file})
        until(f"{is_scored} && {is_idle}")

        runs = []
        for row in random.sample(range(len(records)), repeats):
            (token := tab.locator(f"#cell-{row}")).hover()
            with stopwatch() as click:
                tab.mouse.down()
                tab.mouse.up()
                until_said(row)
            with stopwatch() as marks:
                until(is_idle)
            assert token.get_attribute("aria-selected") == "true"
            searches = []
            for sought in (records[row]["explanation"].split()[0], "w"):
                count = sum(sought in record["explanation"] for record in records)
                with stopwatch() as search:
                    tab.fill("#search", sought)
                    until(f'document.querySelectorAll(".token.match").length === {count}')
                searches += search
            tab.fill("#search", "")
            with stopwatch() as reload:
                tab.reload()
                until_said(row)
                until(is_scored)
            until(is_idle)
            runs.append(
                {
                    "click to its explanation": click[0],
                    "  then to its marks, which need the models": marks[0],
                    "search for a rare word": searches[0],
                    "search that every token matches": searches[1],
                    "reload": reload[0],
                }
            )
        stored = tab.evaluate("Object.values(sessionStorage).join('').length")
    print(f"the tab stores {stored:,} characters")
    return runs


class Page:
    def __init__(self, client: httpx.Client, sampling: dict[str, float]) -> None:
        self._client, self._sampling = client, sampling

    def read(self, text: str) -> dict[str, Any]:
        [view] = self._events("read", text=text)
        return view

    def explained_file(self, text: str, length: int) -> bytes:
        """Return the text as a saved view, with drawn words in place of the verbalizer's."""
        view = self.read(text)
        ids = {role: model["id"] for role, model in view["models"].items()}
        made = {"subject": ids["vectors"], "verbalizer": ids["verbalizer"], **self._sampling}
        said = ({"explanation": words(length), "made": made} for _ in view["records"])
        return "\n".join(map(json.dumps, map(dict.__or__, view["records"], said))).encode()

    def first_words(self, view: dict[str, Any]) -> float:
        """Words come after an explanation's opening tag, so this waits for the fifth token."""
        place = random.randrange(len(view["records"]))
        with stopwatch() as seconds, contextlib.closing(self._explain(view, [place])) as turns:
            next(turn for turn in turns if len(turn[0]["explanation"].split()) >= 5)
        return seconds[0]

    def explain_all(self, view: dict[str, Any]) -> list[dict[str, Any]]:
        places = list(range(len(view["records"])))
        drafts = {draft["index"]: draft for turn in self._explain(view, places) for draft in turn}
        return [drafts[place] | {"place": place} for place in places]

    def score(self, view: dict[str, Any], claims: list[dict[str, Any]]) -> None:
        assert len({claim["explanation"] for claim in claims}) > 0.99 * len(claims)
        [scores] = self._events("score", source=view["source"], claims=claims)
        assert len(scores["rows"]) == len(view["records"])

    def _explain(self, view: dict[str, Any], places: list[int]) -> Any:
        return self._events(
            "explain", source=view["source"], places=places, sampling=self._sampling
        )

    def _events(self, route: str, **body: Any) -> Iterator[Any]:
        with self._client.stream("POST", f"/api/{route}", json=body) as response:
            for event in map(json.loads, response.iter_lines()):
                assert "error" not in event, event
                yield event


@contextlib.contextmanager
def exploring(folder: Path, shape: dict[str, Any], flags: list[str]) -> Iterator[httpx.Client]:
    save_models_without_weights(folder, shape)
    models = [folder / "av", f"--reconstructor={folder}/ar", f"--base-model={folder}/av"]
    with (
        serving("explore", *models, *flags) as (_, url),
        httpx.Client(base_url=url, timeout=600) as client,
    ):
        yield client


if __name__ == "__main__":
    main()
