"""Ways of starting, and GPUs, on which a command cannot do its work."""

import pytest

from tests.launch import python, torchrun
from tests.tiny import save_tiny_model

# There is no such GPU to test on, so the check is told that it has one.
ON_A_T4 = """
import sys, torch
from unittest import mock
from nla_megatron.errors import InputError
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.conversion import convert
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model

source = open_model(sys.argv[1])
with mock.patch("nla_megatron.models.megatron_args.is_before_ampere", return_value=True):
    convert(source, sys.argv[2], Layout(dtype=torch.bfloat16), None)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        try:
            print(load_model(source, Layout(dtype=dtype)).config.params_dtype)
        except InputError as error:
            print(error)
"""


@pytest.mark.parametrize("count", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_several_tasks_without_torchrun_are_refused_with_the_command_to_use(count):
    done = python("-m", "nla_megatron", "check", "missing", env={count: "4"}, check=False)
    assert done.returncode == 1
    assert "4 tasks were started without torchrun" in done.stderr
    assert "srun --ntasks-per-node 1 torchrun" in done.stderr


def test_a_batch_script_and_torchrun_under_srun_are_not_refused():
    command = ["-m", "nla_megatron", "check", "--help"]
    assert "usage" in python(*command, env={"SLURM_NTASKS": "4"}).stdout
    assert "usage" in torchrun(1, *command, env={"SLURM_STEP_NUM_TASKS": "4"}).stdout


def test_a_gpu_older_than_ampere_refuses_bf16_at_the_start_but_still_converts(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    full, half, refused = python("-c", ON_A_T4, model, tmp_path / "out").stdout.splitlines()
    assert (full, half) == ("torch.float32", "torch.float16")
    assert "older than Ampere" in refused
    assert "--fp16 or --nla-fp32" in refused
