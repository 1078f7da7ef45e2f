import functools
import json

import pytest

from nla_megatron.errors import CheckFailed
from nla_megatron.verify.verdict import Result, report
from tests.launch import ROOT, torchrun
from tests.verify import matrix


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    @functools.cache
    def launch(ranks):
        file = tmp_path_factory.mktemp("parity") / "results.json"
        done = torchrun(ranks, matrix.__file__, file, check=False)
        return json.loads(file.read_text()) if file.exists() else {}, done.stderr

    def results(ranks, cell):
        cells, stderr = launch(ranks)
        assert cell in cells, stderr[-6000:]
        return [Result(**result) for result in cells[cell]]

    return results


@pytest.mark.parametrize(
    ("ranks", "cell"),
    [
        (n, cell)
        for table in (matrix.CELLS, matrix.REAL_RUNS, matrix.FAMILIES)
        for n in table
        for cell in table[n]
    ],
)
def test_loss_and_every_gradient_equal_one_ranks_in_both_modes(results_of, ranks, cell):
    replace, add = results_of(ranks, cell)
    for result in (replace, add):
        assert len(result.errors) > 10
        assert max(result.errors.values()) <= result.tolerance, result.title
        assert max(result.control.values()) > 2 * result.tolerance, result.title


@pytest.mark.parametrize(
    ("ranks", "cell", "tensor"),
    [(4, "TP2 SP PP2 qwen3_5_text", "A_log"), (2, "TP2 SP small-gemma4", "block_embeddings")],
)
def test_a_named_models_own_layers_are_among_those_compared(results_of, ranks, cell, tensor):
    assert all(any(tensor in name for name in r.errors) for r in results_of(ranks, cell))


def test_a_wrong_seq_slice_fails_in_both_modes(results_of):
    results = results_of(2, "TP2 SP padded wrong-slice")
    assert [result.matches for result in results] == [False, False]
    with pytest.raises(CheckFailed, match="does not equal one rank in replace mode"):
        report(results, show=False)


def test_recomputing_under_the_wrong_plan_keeps_the_loss_and_still_fails(results_of):
    _, add = results_of(2, "PP2 interleaved full padded wrong-recompute")
    assert add.errors["loss"] <= add.tolerance
    assert not add.matches


def test_a_control_that_goes_unnoticed_fails():
    with pytest.raises(CheckFailed, match="went unnoticed"):
        report([Result("replace mode", {"loss": 0.0}, {"loss": 0.0}, 1e-5)], show=False)


def test_the_command_takes_a_real_runs_flags_and_prints_errors_and_the_control():
    flags = [f"@{ROOT}/configs/qwen2.5-7b.flags", "--attention-backend", "unfused"]
    done = torchrun(2, "-m", "nla_megatron", "verify", *flags, env={"HF_HUB_OFFLINE": "1"})
    assert "ignores --nla-hf-model" in done.stderr
    assert done.stdout.count("caught    control") == 2
    assert done.stdout.splitlines()[-1].startswith("PASS")
