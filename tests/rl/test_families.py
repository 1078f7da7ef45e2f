"""RL on Qwen3.5 and Gemma 4, whose engines and training passes share no layer with a Llama's."""

import shutil
from pathlib import Path

from nla_megatron.data.sidecar_files import save_sidecar
from tests.on_ranks import pytest_on_ranks
from tests.rl.toy_pair import FAMILIES, MODES, save_toy_reconstructor, save_toy_verbalizer
from tests.tiny import tiny_sidecar


def test_one_step_is_a_plain_grpos_for_each_family(pair, tmp_path, pytestconfig):
    folder = shutil.copytree(pair, tmp_path / "pair")
    for family, mode in FAMILIES.items():
        save_toy_verbalizer(folder / family, mode, family, steps=40)
        save_sidecar(tiny_sidecar(kind="model", role="av", **MODES[mode]), folder / family)
        kinds = "linear" if family == "qwen3_5_text" else "sliding"
        first_three = [f"{kinds}_attention"] * 2 + ["full_attention"]
        save_toy_reconstructor(folder / f"{family} ar", family, layer_types=first_three)
    pytest_on_ranks(1, Path(__file__).with_name("families_on_ranks.py"), folder, pytestconfig)
