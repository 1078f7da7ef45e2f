"""`Client.explain` beside `Verbalizer.explain`, at Qwen2.5-7B's shape with random weights.

`serve` and the `Verbalizer` each run in a process of their own, one after the other, on one GPU.
Each is timed from its start to its first answer, and then on many vectors at once.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from processes import LOADED, Process, machine, mark, serving, stopwatch

import nla_megatron

TOP_P = 0.95


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=int, default=2048)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=2, help="the median is reported")
    parser.add_argument("--tiny", action="store_true", help="a small shape, to try this script")
    parser.add_argument("--offline", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()

    import torch
    from weightless import QWEN_7B, TINY, drawing_weights, save_models_without_weights

    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU")
    shape = QWEN_7B | (TINY if args.tiny else {})
    vectors = np.random.default_rng(0).standard_normal((args.vectors, shape["hidden_size"]), "f4")
    if args.offline:
        with drawing_weights():
            verbalizer = nla_megatron.Verbalizer(args.offline)
        verbalizer.explain(vectors[0], top_p=TOP_P, max_new_tokens=args.new_tokens)
        mark("answered")
        mark("measured", rates=rates(verbalizer, vectors, args))
        return

    print(f"{'':10}{'first answer, s':>16}{'tokens/s':>10}  each run")
    with tempfile.TemporaryDirectory() as name:
        save_models_without_weights(folder := Path(name), shape)
        offline = Process(Path(__file__), *sys.argv[1:], f"--offline={folder / 'av'}")
        offline.wait()
        own = show("offline", offline.marked("answered")["at"], offline.marked("measured")["rates"])
        make_client = nla_megatron.Client  # imported before the clock starts
        with serving("serve", folder / "av") as (server, url):
            ready, client = server.age, make_client(url)
            client.explain(vectors[0], top_p=TOP_P, max_new_tokens=args.new_tokens)
            served = show("served", server.age, rates(client, vectors, args))
    print(f"the server had its weights after {server.marked(LOADED)['at']:.1f} s, ", end="")
    print(f"and was ready after {ready:.1f} s")
    print(f"{machine()}, {args.vectors:,} vectors: served over offline is ", end="")
    print(f"{served[0] / own[0]:.2f} for the first answer, {served[1] / own[1]:.2f} for the rate")


def rates(explainer: Any, vectors: np.ndarray, args: argparse.Namespace) -> list[float]:
    """Return each run's tokens a second. Each token is a word."""
    found = []
    for _ in range(args.repeats):
        vectors = np.roll(vectors, 1, axis=1)  # or a server's prefix cache would know them
        with stopwatch() as seconds:
            texts = explainer.explain(vectors, top_p=TOP_P, max_new_tokens=args.new_tokens)
        found.append(sum(len(text.split()) for text in texts) / seconds[0])
    return found


def show(name: str, first: float, runs: list[float]) -> tuple[float, float]:
    rate, each = statistics.median(runs), ", ".join(f"{run:,.0f}" for run in runs)
    print(f"{name:10}{first:16.1f}{rate:10,.0f}  {each}", flush=True)
    return first, rate


if __name__ == "__main__":
    main()
