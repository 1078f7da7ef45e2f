"""NCCL cannot close a group while a CUDA graph holds its collectives."""

import pytest

from nla_megatron.formats.sidecar import save_sidecar
from tests.launch import torchrun
from tests.serving.encoder_decoder.t5 import save_tiny_t5
from tests.tiny import tiny_sidecar

PROGRAM = """
import faulthandler, gc, sys
from torch.distributed import destroy_process_group
from nla_megatron import Verbalizer
from tests.tiny import tiny_vectors

def used(model, ranks):
    faulthandler.dump_traceback_later(150, exit=True)
    verbalizer = Verbalizer(model, tensor_model_parallel_size=ranks)
    verbalizer.explain(tiny_vectors(4), temperature=0, max_new_tokens=8)
    return verbalizer

gc.disable()
decoder, t5 = sys.argv[1:]
used(decoder, 2)  # dropped, and the next layout closes its groups
used(decoder, 1)
kept = used(decoder, 2), used(t5, 2)
destroy_process_group()
print("closed")
"""


@pytest.mark.gpu
def test_groups_close_after_verbalizers_that_were_dropped_or_kept(verbalizers, tmp_path):
    save_tiny_t5(tmp_path, flan=True)
    save_sidecar(tiny_sidecar(kind="model", role="av"), tmp_path)
    (program := tmp_path / "program.py").write_text(PROGRAM)
    done = torchrun(2, program, verbalizers / "llama-replace", tmp_path)
    assert done.stdout.count("closed") == 2
