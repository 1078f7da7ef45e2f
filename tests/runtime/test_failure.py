"""Two torchruns on loopback stand for two nodes. Nothing but our watcher would end the second."""

import subprocess

import pytest
import torch

from tests.launch import environment, free_port, torchrun, torchrun_command

JOB = """
import os, signal, sys, time
import torch.distributed as dist
from nla_megatron.errors import InputError
from nla_megatron.runtime.failure import fail, watch_other_nodes

watch_other_nodes()
ending, first = sys.argv[1], os.environ["RANK"] == "0"
if ending == "success":
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(2 * first)
elif not first:
    time.sleep(3600)
elif ending == "error":
    fail(InputError("data.parquet, row 7: no marker"))
else:
    os.kill(os.getpid(), signal.SIGKILL)
"""

RESTARTED = """
import os
from nla_megatron.errors import InputError
from nla_megatron.runtime.failure import fail, watch_other_ranks

is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
if os.environ["RANK"] == "1":  # as on a node that replaces a lost one
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"
watch_other_ranks()
if is_first_attempt:
    fail(InputError("the node is lost"))
print("joined")
"""

SLOW = """
import time
import torch.distributed as dist
from nla_megatron.compat.launcher import from_every_rank
from nla_megatron.runtime.ranks import by_first_rank, join_ranks, set_timeout

from_every_rank("started", "")
set_timeout(0.1)
join_ranks()
print(by_first_rank(lambda: time.sleep(7) or "merged"), flush=True)
dist.barrier() if dist.get_rank() else time.sleep(3600)
"""

ONE_GPU_EACH = """
import os, sys, types, torch
from nla_megatron.compat.devices import share_gpus_if_needed

torch.cuda.device_count = torch.cuda.is_available = lambda: 1
card = types.SimpleNamespace(uuid=sys.argv[1][int(os.environ["RANK"])])
torch.cuda.get_device_properties = lambda index: card
before = dict(os.environ)
sharers = share_gpus_if_needed()
changed = sorted(name for name in os.environ.keys() - before.keys() if "NCCL" in name)
sys.stdout.write(f"{sharers} {os.environ['LOCAL_RANK']} {changed}\\n")
"""


def run_on_two_nodes(tmp_path, ending, failing_node=0):
    script, port = tmp_path / "job.py", free_port()
    script.write_text(JOB.replace('== "0"', f'== "{failing_node}"'))
    nodes = [
        subprocess.Popen(
            torchrun_command(1, "--nnodes=2", f"--node-rank={node}", script, ending, port=port),
            env=environment(GLOO_SOCKET_IFNAME="lo"),
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    try:
        return [(node.communicate(timeout=200)[1], node.returncode) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


def test_an_error_on_one_node_ends_both_with_its_message(tmp_path):
    for stderr, code in run_on_two_nodes(tmp_path, "error", failing_node=1):
        assert code == 1
        assert "nla-megatron: error: rank 1: data.parquet, row 7: no marker" in stderr


@pytest.mark.parametrize("node", [0, 1])
def test_a_killed_rank_ends_the_other_node(tmp_path, node):
    stderr, code = run_on_two_nodes(tmp_path, "kill", failing_node=node)[1 - node]
    assert code == 1
    assert f"rank {node} was killed" in stderr


def test_a_node_that_finishes_first_does_not_end_the_other(tmp_path):
    assert [code for _, code in run_on_two_nodes(tmp_path, "success")] == [0, 0]


def test_on_one_node_the_message_is_torchruns_root_cause(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    done = torchrun(2, tmp_path / "job.py", "error", check=False, timeout=200)
    assert "rank 0: data.parquet, row 7: no marker" in done.stderr.rpartition("Root Cause")[2]


def test_a_job_starts_again_although_its_nodes_disagree_on_the_restart_count(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    done = torchrun(2, "--max-restarts=1", tmp_path / "job.py", timeout=200)
    assert done.stdout.count("joined") == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="the message is gloo's")
def test_the_others_outwait_rank_0_but_not_a_collective_that_never_comes(tmp_path):
    (tmp_path / "job.py").write_text(SLOW)
    done = torchrun(2, tmp_path / "job.py", check=False, timeout=200)
    assert done.stdout.count("merged") == 2
    assert "Timed out waiting 6000ms" in done.stderr


@pytest.mark.parametrize(("cards", "sharers"), [("AB", 1), ("AA", 2)])
def test_ranks_that_each_see_one_gpu_share_it_only_if_it_is_the_same(tmp_path, cards, sharers):
    (tmp_path / "job.py").write_text(ONE_GPU_EACH)
    seen = torchrun(2, tmp_path / "job.py", cards).stdout.splitlines()
    changed = ["NCCL_HOSTID", "NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME"] if sharers > 1 else []
    assert seen == [f"{sharers} 0 {changed}"] * 2
