import json
import re

import pytest

from tests.auditing.study import NEW_TOKENS, save_study
from tests.commands import run_all
from tests.launch import ROOT


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return save_study(tmp_path_factory.mktemp("audit"))


@pytest.fixture(scope="session")
def scan(root):
    def command(name, corpus, *flags):
        limit = f"--max-new-tokens={NEW_TOKENS}"
        return ["scan", root / "av", root / corpus, "--output", root / name, limit, *flags]

    return command


@pytest.fixture(scope="session")
def in_any_layout(root, scan):
    def commands(tag, *layout):
        scored = ["--reconstructor", root / "ar", "--id-column=id", *layout]
        sampled = ["--at=random:4", "--samples=3", "--seed=5", *layout]
        return {
            f"unsure{tag}": scan(f"unsure{tag}", "chats.jsonl", "--at=entropy:5", *scored),
            f"sampled{tag}": scan(f"sampled{tag}", "texts.txt", *sampled),
        }

    return commands


@pytest.fixture(scope="session")
def one_rank(root, scan, in_any_layout):
    lines = [json.dumps({"text": text}) for text in ("short", " ", "long " * 20)]
    image = {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}
    (root / "messy.jsonl").write_text("\n".join([*lines, '{"text": ', json.dumps(image), '"abc"']))
    greedy, messy = ["--temperature=0", "--id-column=id"], ["--skip-bad", "--max-context=12"]
    whole = ["--reconstructor", root / "ar", "--vectors", "--keep", "arm", "n"]
    tuned = ["--at=last", "--vectors", *greedy]
    scans = {
        "all": ("chats.jsonl", *greedy, *whole),
        "answers": ("chats.jsonl", *greedy, "--at=before-answer"),
        "roles": ("chats.jsonl", *greedy, "--roles", "assistant", "tool", "--at=every:2"),
        "tuned-scan": ("chats.jsonl", *tuned, "--base-model", root / "tuned"),
        "minus": ("chats.jsonl", *tuned, "--minus", root / "tuned"),
        "cut": ("messy.jsonl", *messy, "--at=every:4"),
        "skip": ("messy.jsonl", *messy, "--at=last", "--too-long=skip"),
    }
    commands = {name: scan(name, *arguments) for name, arguments in scans.items()}
    commands["rescored"] = ["score", root / "ar", root / "all" / "explanations.parquet"]
    page = (ROOT / "docs" / "sharing.md").read_text("utf-8")
    exports = re.findall(r"(?m)^nla-megatron convert (\S+) (\S+)$", page)
    for half, (checkpoint, export) in zip(("av", "ar"), exports, strict=True):
        commands[f"save-{half}"] = ["convert", root / half, root / checkpoint]
        commands[f"export-{half}"] = ["convert", root / checkpoint, root / "hub/your-name" / export]
    return run_all(root, 1, commands | in_any_layout(""))
