"""flash-linear-attention inside a model. It takes only wide heads, which the other tests lack."""

from pathlib import Path

import pytest

from nla_megatron.kernels import delta_chunks
from tests.on_ranks import pytest_on_ranks
from tests.tiny import save_tiny_model

HEADS_OF_27B = {"linear_num_key_heads": 16, "linear_num_value_heads": 48}
HEADS_OF_27B |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.mark.gpu
@pytest.mark.skipif(not delta_chunks.is_installed(), reason="needs fla-core")
def test_a_step_on_its_kernels_equals_one_in_torch(tmp_path, pytestconfig):
    save_tiny_model(tmp_path, "qwen3_5_text", **HEADS_OF_27B)
    pytest_on_ranks(1, Path(__file__).with_name("delta_net_on_ranks.py"), tmp_path, pytestconfig)
