"""The code on docs/oracles.md, with a small model in the published ones' place."""

import re
import shlex

import transformers

from nla_megatron import load_sidecar
from tests.launch import ROOT, python
from tests.tiny import save_tiny_model


def test_an_oracle_is_trained_and_asked_as_the_page_says(tmp_path):
    subject = save_tiny_model(tmp_path / "subject", "qwen3", vocab_size=260)
    tokenizer = transformers.AutoTokenizer.from_pretrained(subject)
    tokenizer.add_tokens([" ?"])
    tokenizer.save_pretrained(subject)
    page = (ROOT / "docs" / "oracles.md").read_text().replace("Qwen/Qwen3-8B", str(subject))
    page = re.sub(r"adamkarvonen/checkpoints[\w-]*", "oracle", page).replace("= 18", "= 2")
    ask, write_rows = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    [command] = re.findall(r"```sh\nnla-megatron (.*?)```", page, re.DOTALL)
    train = shlex.split(command.replace("\\\n", ""))
    train += "--nla-lora-rank 16 --micro-batch-size 2 --train-iters 40 --lr 3e-3".split()

    here = f"import os; os.chdir({str(tmp_path)!r})\n"
    python("-c", here + write_rows)
    python("-c", f"{here}from nla_megatron.cli import main; main({train!r})")
    sidecar = load_sidecar(tmp_path / "oracle")
    assert (sidecar.mode, sidecar.inject_layer, sidecar.marker.token_id) == ("add", 1, 259)
    assert python("-c", here + ask.replace("[-4:]", "[-8:]")).stdout == "To Lisbon.\n"
