"""A subject that is a LoRA fine-tune, whose recorded base is on someone else's machine."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from nla_megatron.data.report_file import read_report
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.errors import InputError
from tests.adapters import load_adapter, save_adapter
from tests.auditing.study import CHATS, LAYER, ids_of, rows_of
from tests.commands import read_json_lines, run_all, run_here
from tests.reference import block_output, load_reference


@pytest.fixture(scope="module")
def organism(root):
    config = save_adapter(root / "organism", root / "base") / "adapter_config.json"
    elsewhere = {"base_model_name_or_path": "/cluster/base"}
    config.write_text(json.dumps(json.loads(config.read_text()) | elsewhere))
    return config.parent


def test_each_command_reads_with_it_once_its_base_is_named(root, organism, scan, tmp_path):
    named = f"--nla-adapter-base={organism}={root / 'base'}"
    last, as_subject = ["--at=last", "--vectors", named], ["--base-model", organism]
    pair = [root / "av", "--reconstructor", root / "ar", "--max-new-tokens=2"]
    extract = ["extract", organism, root / "texts.txt", "--output", tmp_path / "data"]
    rows = f"{tmp_path / 'data' / 'av_sft.parquet'}@[:20]"
    commands = {
        "scan": scan("organism-scan", "chats.jsonl", *last, *as_subject),
        "minus": scan("organism-minus", "chats.jsonl", *last, "--minus", organism),
        "extract": [*extract, f"--nla-extract-layer={LAYER}", "--positions-per-document=1", named],
        "evaluate": ["evaluate", rows, "--verbalizer", *pair, *as_subject, named],
        "explain": ["explain", *pair, "--text=abc", *as_subject, named],
    }
    commands["evaluate"] += ["--output", tmp_path / "report"]
    run_all(tmp_path, 1, commands)

    model = load_adapter(organism, root / "base").merge_and_unload()
    tuned, base = (
        np.stack([block_output(each, ids_of(chat), LAYER)[-1] for chat in CHATS])
        for each in (model, load_reference(root / "base"))
    )
    assert not np.allclose(tuned, base, atol=1e-2)
    for name, wanted in (("organism-scan", tuned), ("organism-minus", base - tuned)):
        np.testing.assert_allclose([r[VECTOR] for r in rows_of(root / name)], wanted, atol=1e-4)
    row = pd.read_parquet(tmp_path / "data" / "av_sft.parquet").iloc[0]
    wanted = block_output(model, row.token_ids.tolist(), LAYER)[-1]
    np.testing.assert_allclose(row[VECTOR], wanted, atol=1e-4)
    assert "kl_recovered" in read_report(tmp_path / "report").figures
    assert len(read_json_lines(tmp_path / "explain.stdout")) == 3


def test_a_base_without_a_name_is_the_pairs_and_the_message_shows_the_other_form(root, organism):
    flags = ["--text=abc", "--base-model", organism, "--nla-adapter-base", root / "base"]
    with pytest.raises(InputError, match=re.escape(f"--nla-adapter-base {organism}=MODEL")):
        run_here("explain", root / "av", *flags)
