import pytest
import torch

from tests.launch import python
from tests.reference import load_reference
from tests.tiny import save_tiny_model

BESIDE_HUGGING_FACE = """
import sys, torch
from nla_megatron.compat.devices import prepare_machine
from tests.reference import load_reference

zeros = torch.zeros
prepare_machine()
assert (torch.zeros is zeros) == torch.cuda.is_available(), "patches belong on CPU alone"
with torch.device("meta"):
    assert torch.empty(1).is_meta
print(load_reference(sys.argv[1])(torch.arange(9)[None]).logits.sum().item())
"""


def test_hugging_face_models_in_the_same_process_compute_what_they_did(tmp_path):
    expected = load_reference(save_tiny_model(tmp_path))(torch.arange(9)[None]).logits.sum().item()
    assert float(python("-c", BESIDE_HUGGING_FACE, tmp_path, cold=True).stdout) == pytest.approx(
        expected, abs=1e-3
    )
