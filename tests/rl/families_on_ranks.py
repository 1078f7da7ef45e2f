"""Run by test_families.py: an RL step of families with their own layers, beside a plain GRPO."""

import pytest
from safetensors.torch import load_file

from tests.rl.steps_on_ranks import (
    FOLDER,
    LORA,
    Position,
    Rig,
    Twin,
    plain_grpo,
    with_moved_sites,
)
from tests.rl.toy_pair import FAMILIES


@pytest.mark.parametrize(("family", "mode"), FAMILIES.items())
def test_a_steps_figures_and_gradients_are_a_plain_grpos(family, mode):
    av, ar = FOLDER / family, FOLDER / f"{family} ar"
    options = {"verbalizer": str(av), "reconstructor": str(ar), "recompute": mode == "add"}
    rig = Rig("alone", mode, LORA, lr=0.0, max_logprob_gap=100.0, **options)
    head = load_file(ar / "value_head.safetensors")["weight"].requires_grad_()
    twins = Twin(rig.policy), Twin(rig.critic, head)
    rig.at = Position(step=1)
    figures = rig.step()
    wanted = plain_grpo(rig.rollouts, mode, *twins)

    assert {name: figures[name] for name in wanted} == pytest.approx(wanted, rel=2e-4, abs=1e-6)
    assert wanted["kl"] > 1e-5 and wanted["malformed"] < 1
    assert figures["logprob_gap"] < 1e-4  # the engine drew from the model that the step trained
    assert max(twin.error() for twin in twins) < 2e-4
    rig.at = Position(step=1)
    rig.step(with_moved_sites)
    assert twins[0].error() > 1e-2
