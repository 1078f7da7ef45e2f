import pytest

from nla_megatron.models.sizes import parameters_of
from nla_megatron.weights.model_source import open_model
from tests.reference import load_reference
from tests.tiny import save_tiny_model


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "qwen3_5_text"])
def test_the_estimate_is_near_the_count_of_hugging_faces_weights(family, tmp_path):
    folder = save_tiny_model(tmp_path, family)
    estimate = parameters_of(open_model(folder).architecture)
    assert estimate == pytest.approx(load_reference(folder).num_parameters(), rel=0.1)
