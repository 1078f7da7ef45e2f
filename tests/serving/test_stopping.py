"""Every rank must end by itself, whenever the end comes."""

import signal
import time

import httpx
import psutil
import pytest

from nla_megatron.data.sidecar_files import save_sidecar
from tests.generation.encoder_decoder.t5 import save_tiny_t5
from tests.launch import python, torchrun
from tests.serving.servers import running
from tests.serving.traffic import SERVER_FLAGS, send_load
from tests.tiny import tiny_sidecar
from tests.verbalizers import Reference

PROGRAM = """
import faulthandler, gc, sys
from torch.distributed import destroy_process_group
from nla_megatron import Verbalizer
from tests.tiny import tiny_vectors

def used(model, ranks):
    faulthandler.dump_traceback_later(600, exit=True)
    verbalizer = Verbalizer(model, tensor_model_parallel_size=ranks)
    verbalizer.explain(tiny_vectors(4), temperature=0, max_new_tokens=8)
    return verbalizer

gc.disable()
decoder, t5 = sys.argv[1:]
used(decoder, 2)  # dropped
used(decoder, 1)
kept = used(decoder, 2), used(t5, 2)
destroy_process_group()
print("closed")
"""


def test_a_server_that_is_still_starting_says_so_and_answers_and_stops(verbalizers, tmp_path):
    """torchrun signals a rank's whole process group, as Ctrl-C does: the front ends too."""
    model = verbalizers / "llama-replace"
    command = ["serve", model, *SERVER_FLAGS, "--tensor-model-parallel-size=2"]
    with running(
        tmp_path, *command, ranks=2, module="tests.serving.slow_start", cold=False, health=503
    ) as server:
        send_load(server, Reference(model), range(20))
        assert "still starting" in httpx.get(f"{server.url}/health").text
    assert server.output.count("holding back") == 2, server.output
    server.assert_stopped_cleanly()


def test_no_rank_waits_for_a_first_rank_that_died_while_stopping(verbalizers, tmp_path):
    command = ["serve", verbalizers / "llama-replace", *SERVER_FLAGS]
    with running(tmp_path, *command, "--tensor-model-parallel-size=2", ranks=2) as server:
        ranks = psutil.Process(server.process.pid).children()
        [first] = [rank for rank in ranks if rank.environ().get("RANK") == "0"]
        first.suspend()
        server.process.terminate()
        time.sleep(2)  # for the other rank to pass the signal on
        first.kill()
        server.process.wait(120)
    assert "forcefully exiting" not in server.output, server.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_dumps_no_stack_once_the_engine_is_imported(number):
    program = (
        "from nla_megatron.compat.devices import prepare_machine; prepare_machine(); "
        f"import nla_megatron.compat.engine, signal; signal.raise_signal({number})"
    )
    done = python("-c", program, cold=True, check=False)
    assert done.returncode == -number
    assert "Stack (most recent call first)" not in done.stderr


@pytest.mark.gpu
def test_groups_close_after_verbalizers_that_were_dropped_or_kept(verbalizers, tmp_path):
    """NCCL cannot close a group while a CUDA graph holds its collectives."""
    save_tiny_t5(tmp_path, flan=True)
    save_sidecar(tiny_sidecar(kind="model", role="av"), tmp_path)
    (program := tmp_path / "program.py").write_text(PROGRAM)
    done = torchrun(2, program, verbalizers / "llama-replace", tmp_path)
    assert done.stdout.count("closed") == 2
