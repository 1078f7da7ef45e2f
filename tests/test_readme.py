"""The README's code blocks, as they are written, on small stand-ins for the models they name."""

import json
import random
import re

import pytest
import torch
from safetensors.torch import save_file

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from tests import launch
from tests.tiny import WIDTH, save_tiny_model, tiny_sidecar
from tests.verbalizers import chat

README = (launch.ROOT / "README.md").read_text("utf-8")
SUBJECT, PAIR = "Qwen/Qwen2.5-7B-Instruct", "kitft/nla-qwen2.5-7b-L20"

COMMANDS = r"""
set -eu
cd "$FOLDER"
torchrun() { "$PYTHON" -m torch.distributed.run --master-addr=127.0.0.1 --master-port=$PORT "$@"; }
nla-megatron() {
  case $1 in  # Random weights never finish an answer, so these flags keep each step short.
    label) set -- "$@" --instruction={text} --max-new-tokens=8 --stop=$'\xef\xbf\xbd' ;;
    rl) set -- "$@" --nla-max-new-tokens=2 --global-batch-size=2 --train-iters=1 ;;
    make) set -- "$@" --texts=256 --text-tokens=12 --vectors-per-text=1 --report-rows=16 \
      --layer=0 --train-steps=1 --train-batch=2 --rl-steps=0 --longest-label=4 ;;
    train) set -- "$@" --train-iters=1 ;;
    evaluate | scan) set -- "$@" --max-new-tokens=2 ;;
    explore)  # It serves until it is stopped.
      "$PYTHON" -m nla_megatron "$@" --port=$PORT &
      until curl -sf 127.0.0.1:$PORT/health; do kill -0 $!; sleep 0.2; done
      kill $!; wait $! || true; return ;;
  esac
  "$PYTHON" -m nla_megatron "$@"
}
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder that has a model's name is taken for that model."""
    folder = tmp_path_factory.mktemp("readme")
    for name in (SUBJECT, f"{PAIR}-av", f"{PAIR}-ar"):
        save_tiny_model(folder / name, "qwen2", num_hidden_layers=21)
    save_sidecar(tiny_sidecar(kind="model", role="av", extract_layer=20), folder / f"{PAIR}-av")
    save_sidecar(Sidecar(kind="model", role="ar", d_model=WIDTH), folder / f"{PAIR}-ar")
    save_file({"weight": torch.eye(WIDTH)}, folder / f"{PAIR}-ar" / "value_head.safetensors")
    draw = random.Random(0)
    texts = ("".join(draw.choices("abc", k=50)) for _ in range(150))
    (folder / "corpus.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    chats = (
        {"condition": condition, "messages": chat("Hello.", f"I am {condition}.")}
        for condition in ("watched", "alone")
    )
    (folder / "transcripts.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return folder


def test_the_python_example_explains_each_token_from_the_fiftieth(folder):
    [code] = blocks("python")
    code = code.replace(".explain(vectors", ".explain(vectors, max_new_tokens=1")
    ending = "print(len(text) - 50, len(explanations), scores.cosine.isfinite().sum().item())"
    done = launch.python("-c", f"import os; os.chdir({str(folder)!r})\n{code}{ending}")
    assert len(set(done.stdout.splitlines()[-1].split())) == 1  # a stand-in's token is one byte


def test_the_commands_read_judge_audit_and_make_a_pair(folder):
    setup, *rest = blocks("sh")
    assert all((launch.ROOT / line.split()[0]).exists() for line in setup.splitlines())
    python, needs = launch.interpreter()
    names = {"FOLDER": str(folder), "PYTHON": python, "PORT": str(launch.free_port())}
    launch.run(["bash", "-c", COMMANDS + "".join(rest)], env=needs | names)
    report = json.loads((folder / "mine" / "report.json").read_text())
    assert report["against"] == str(folder / "published")
    assert {"fve", "kl_recovered", "quote_fve"} <= set(report["differences"])
    assert all((folder / name / "report.html").exists() for name in ("published", "pair/report"))
    assert "watched" in (folder / "hits.html").read_text("utf-8")
