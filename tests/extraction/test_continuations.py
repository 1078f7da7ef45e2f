"""Labels that say how the subject goes on."""

import pyarrow.parquet as pq
import pytest
import torch

from nla_megatron.errors import InputError
from nla_megatron.prompts.templates import wrap_explanation
from tests.commands import run_all, run_here
from tests.reference import load_reference
from tests.tiny import save_tiny_model, tiny_tokenizer


def test_a_continuation_is_what_hugging_face_writes_greedily(tmp_path):
    model, tokenizer = save_tiny_model(tmp_path / "model"), tiny_tokenizer()
    (text := tmp_path / "text.txt").write_text("the.cat.sat.on.a.mat\nand.then.it.ran.off")
    flags = "--nla-extract-layer=1 --held-out=0 --label-tokens=2 --continuation-tokens=3".split()
    run_all(tmp_path, 1, {"run": ["extract", model, text, "--output", tmp_path / "data", *flags]})
    rows = pq.read_table(tmp_path / "data" / "av_sft.parquet").to_pylist()
    reference, labels = load_reference(model), []
    for ids in (row["token_ids"] for row in rows):
        written = reference.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)
        following = tokenizer.decode(written[0, len(ids) :], skip_special_tokens=True).strip()
        labels.append(tokenizer.decode(ids[-2:]) + f" -> {following}" * bool(following))
    assert [row["response"] for row in rows] == list(map(wrap_explanation, labels))
    assert len({label[2:] for label in labels}) > 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shortest-label=9", "--shortest-label 9 is over --label-tokens 8"),
        ("--continuation-share=0.5", "goes with --continuation-tokens"),
        ("--label-column=x --continuation-tokens=2", "Drop --continuation-tokens"),
        ("--label-column=x --show-whitespace", "Drop --show-whitespace"),
        ("--nearest-first --show-whitespace", "Drop --show-whitespace"),
    ],
)
def test_label_flags_that_contradict_each_other_are_refused(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        run_here("extract", "m", "t", "--output", tmp_path, "--nla-extract-layer=0", *flags.split())
