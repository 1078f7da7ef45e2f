"""Two torchruns on loopback stand for two nodes. Nothing but our watcher would end the second."""

import subprocess

import pytest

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
