"""`--nla-inject` on each version of Megatron-LM that the README promises."""

import os
import runpy
from pathlib import Path

import pytest

from nla_megatron import load_sidecar
from nla_megatron.compat.version import COMMAND_VERSIONS, SCRIPT_VERSIONS
from tests.launch import ROOT, torchrun
from tests.other_versions import environment_with
from tests.training.runs import Run
from tests.training.test_scripts import STEPS, check_trained

CHECKOUTS = list(filter(None, os.environ.get("MEGATRON_LM_DIR", "").split(os.pathsep)))


@pytest.mark.parametrize("version", sorted({*SCRIPT_VERSIONS} - {*COMMAND_VERSIONS}))
def test_a_script_trains_and_saves_on_an_older_release(version, tiny, tmp_path):
    script = ROOT / "tests/training/portable_pretrain.py"
    flags = [*tiny.flags, *STEPS, "--nla-mode", "add", "--save", tmp_path, "--save-interval", 3]
    flags += ["--eval-interval", 3, "--eval-iters", 1, "--nla-valid-data", tiny.data]
    env = environment_with(f"megatron {version}")
    done = torchrun(1, "-m", "nla_megatron", script, *flags, cold=True, env=env)
    assert f"running on Megatron {version}." in done.stdout
    check_trained(done, tiny, "add")
    assert load_sidecar(tmp_path).mode == "add"


@pytest.mark.parametrize("version", SCRIPT_VERSIONS)
@pytest.mark.parametrize(("mode", "second"), [("replace", "context"), ("add", "pipeline")])
def test_megatron_lms_own_pretrain_gpt_trains_with_the_flag(tiny, tmp_path, version, mode, second):
    script = checkout_of(version) / "pretrain_gpt.py"
    size = "--context-parallel-size" if second == "context" else "--pipeline-model-parallel-size"
    flags = ["--tensor-model-parallel-size", 2, "--sequence-parallel", size, 2, "--nla-mode", mode]
    flags += ["--save", tmp_path, "--save-interval", 3, "--eval-interval", 3, "--eval-iters", 1]
    flags += ["--nla-valid-data", tiny.data, "--transformer-impl", "local"]
    done = torchrun(4, "-m", "nla_megatron", script, *tiny.flags, *STEPS, *flags, cold=True)
    check_trained(done, tiny, mode)
    assert Run(done.stdout).evaluated("shuffled gap")
    assert load_sidecar(tmp_path).mode == mode


def checkout_of(version):
    for folder in map(Path, CHECKOUTS):
        info = runpy.run_path(folder / "megatron/core/package_info.py")
        if f"{info['MAJOR']}.{info['MINOR']}" == version:
            return folder
    pytest.skip(f"NOT TESTED: Megatron-LM {version}'s pretrain_gpt.py. Add it to MEGATRON_LM_DIR")
