"""The models and the transcripts that the tests of `scan` and `NLA` share."""

import json

import pyarrow.parquet as pq

from nla_megatron.data.sidecar_files import save_sidecar
from tests.chat_models import AGENT_CHAT, AGENT_TEMPLATE, TOOLS
from tests.tiny import save_tiny_model, save_tiny_reconstructor, tiny_sidecar, tiny_tokenizer
from tests.verbalizers import chat, save_verbalizer

LAYER, NEW_TOKENS = 2, 4
TOKENIZER = tiny_tokenizer()
TOKENIZER.chat_template = AGENT_TEMPLATE
CHATS = [
    {"id": "agent", "arm": "a", "n": 1, "messages": AGENT_CHAT, "tools": TOOLS},
    {"id": "007", "arm": "b", "n": 2.5, "messages": chat("Hé <b>", "No.")},
    {"id": "open", "arm": None, "messages": chat("One", "Two", "Three?")},
]
TEXTS = [f"text number {number}, and so on" for number in range(150)]


def save_study(root):
    for name, family in (("base", "qwen3"), ("tuned", "llama")):
        TOKENIZER.save_pretrained(save_tiny_model(root / name, family))
    save_verbalizer(root / "av")
    save_sidecar(tiny_sidecar(kind="model", role="av", base_model=str(root / "base")), root / "av")
    save_tiny_reconstructor(root / "ar")
    (root / "chats.jsonl").write_text("\n".join(map(json.dumps, CHATS)))
    (root / "texts.txt").write_text("\n".join(TEXTS))
    return root


def ids_of(row, **options):
    return TOKENIZER.apply_chat_template(
        row["messages"], tools=row.get("tools"), **options
    ).input_ids


def rows_of(folder):
    return pq.read_table(folder / "explanations.parquet").to_pylist()
