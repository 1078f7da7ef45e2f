"""How soon `explore` answers on one GPU, at Qwen2.5-7B's shape with random weights.

The command runs in a process of its own, and gets the requests that its page makes.
"""

import argparse
import contextlib
import json
import random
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
    args, flags = parser.parse_known_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU")

    shape = QWEN_7B | (TINY if args.tiny else {})
    with tempfile.TemporaryDirectory() as folder, exploring(Path(folder), shape, flags) as client:
        # At temperature 0, random weights could repeat one explanation, which is scored once.
        page = Page(client, {"temperature": 1, "max_new_tokens": args.new_tokens})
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


class Page:
    def __init__(self, client: httpx.Client, sampling: dict[str, float]) -> None:
        self._client, self._sampling = client, sampling

    def read(self, text: str) -> dict[str, Any]:
        [view] = self._events("read", text=text)
        return view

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
