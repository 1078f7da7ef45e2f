"""A split server with CUDA graphs on. On CPU, test_pretrained.py covers these layouts."""

import pytest

from tests.serving.servers import assert_all_end, running
from tests.serving.traffic import SERVER_FLAGS, send_load
from tests.verbalizers import Reference

SPLIT = "--tensor-model-parallel-size=2 --sequence-parallel --pipeline-model-parallel-size=2"


@pytest.mark.gpu
def test_each_request_gets_its_own_answer_and_sigterm_stops_all_ranks(verbalizers, tmp_path):
    model = verbalizers / "llama-add"
    with running(
        tmp_path, "serve", model, *SERVER_FLAGS, *SPLIT.split(), ranks=4, cold=False
    ) as server:
        send_load(server, Reference(model), range(60))
        processes = server.processes()
    assert_all_end(processes)
    server.assert_stopped_cleanly()
