"""Run by test_exports.py under each version: what transformers alone makes of each export."""

import json
import re
import sys
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING

TEXTS = ["Hello, ω!  two spaces . </s>x", " <extra>tail", "hell hello\n"]
TOKENS = torch.randint(2, 259, (2, 21), generator=torch.Generator().manual_seed(0))
VECTORS = 30 * torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
EXPLANATION = "a {small} dog"


def tokenized(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encoded = dict(tokenizer(TEXTS))
    templates = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    return {
        "encoded": encoded,
        "decoded": tokenizer.batch_decode(encoded["input_ids"], skip_special_tokens=True),
        "special": sorted(tokenizer.all_special_ids),
        "templates": templates or tokenizer.chat_template,
    }


@torch.no_grad()
def logits_of(model):
    if model.config.is_encoder_decoder:
        return model(TOKENS, decoder_input_ids=TOKENS, use_cache=False).logits
    return model(TOKENS).logits


def answer(explain, model, vector):
    """Return the card's answer, and the logits of its first token, which show far smaller slips."""
    steps = []
    with model.register_forward_hook(lambda _, inputs, out: steps.append(out.logits[0, -1])):
        return explain(vector, max_new_tokens=8), steps[0]


def run_card(folder):
    [code] = re.findall(r"(?ms)^```python\n(.*?)^```$", (folder / "README.md").read_text("utf-8"))
    exec(code.replace('FOLDER = "."', f"FOLDER = {str(folder)!r}", 1), names := {})
    found = {"dtype": str(names["model"].dtype), "tokenizer": tokenized(folder)}
    if "reconstruct" in names:
        error = names["squared_error"](EXPLANATION, VECTORS[0])
        return found | {"vector": names["reconstruct"](EXPLANATION), "error": error}
    if "explain" in names:
        answers = [answer(names["explain"], names["model"], vector) for vector in VECTORS]
        found["answers"], found["first logits"] = map(list, zip(*answers, strict=True))
    return found | {"logits": logits_of(names["model"])}


if __name__ == "__main__":
    results = {
        folder.name: run_card(folder)
        for folder in sorted(Path(sys.argv[1]).iterdir())
        if json.loads((folder / "config.json").read_text())["model_type"] in CONFIG_MAPPING
    }
    torch.save(results | {"version": transformers.__version__}, sys.argv[2])
