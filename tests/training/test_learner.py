import json
import shutil
from pathlib import Path

import pytest

from tests.launch import python
from tests.on_ranks import pytest_on_ranks
from tests.tiny import tiny_vectors
from tests.verbalizers import PROMPT, Reference, chat, save_verbalizer

FRESH = """
import json, sys, torch
from nla_megatron import Verbalizer
from tests.tiny import tiny_vectors

for folder in sys.argv[1:]:
    with Verbalizer(folder, dtype=torch.float32) as verbalizer:
        print(json.dumps(verbalizer.explain(tiny_vectors(8), temperature=0, max_new_tokens=8)))
"""


@pytest.mark.parametrize(("ranks", "layouts"), [(1, 1), (2, 3), (4, 1)])
def test_after_a_step_the_model_says_what_a_fresh_process_says_with_its_weights(
    ranks, layouts, tmp_path, pytestconfig
):
    for mode in ("replace", "add"):
        save_verbalizer(tmp_path / mode, "qwen2", mode)
    pytest_on_ranks(ranks, Path(__file__).with_name("learner_on_ranks.py"), tmp_path, pytestconfig)

    updated = sorted((tmp_path / "updated").iterdir())
    assert len(updated) == 2 * layouts
    for folder in updated:
        shutil.copy(tmp_path / folder.name.split()[0] / "nla_meta.yaml", folder)
    fresh = python("-c", FRESH, *updated).stdout.splitlines()
    for folder, line in zip(updated, fresh, strict=True):
        reference, said = Reference(folder), json.loads((folder / "said").read_text())
        texts = reference.tokenizer.batch_decode([ids for ids, _ in said], skip_special_tokens=True)
        assert [text.strip() for text in texts] == json.loads(line), folder.name
        for vector, (ids, log_probs) in zip(tiny_vectors(8), said, strict=True):
            wanted = reference.answer(chat(PROMPT), [vector])
            assert (ids, log_probs) == (wanted[0], pytest.approx(wanted[1], abs=1e-3)), folder.name
