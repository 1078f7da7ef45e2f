from pathlib import Path

import pytest

from nla_megatron.errors import InputError
from nla_megatron.generation.generator import load_generator
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import open_model
from tests.generation.encoder_decoder.t5 import save_tiny_t5
from tests.on_ranks import pytest_on_ranks


@pytest.mark.parametrize("ranks", [1, 2])
def test_decoding_is_exact_under_tensor_parallelism(ranks, tmp_path, pytestconfig):
    save_tiny_t5(tmp_path / "flan", flan=True)
    save_tiny_t5(tmp_path / "original", flan=False)
    pytest_on_ranks(ranks, Path(__file__).with_name("decoding_on_ranks.py"), tmp_path, pytestconfig)


@pytest.mark.parametrize(
    ("layout", "flag"),
    [
        (Layout(pipeline_model_parallel_size=2), "--pipeline-model-parallel-size"),
        (Layout(tensor_model_parallel_size=2, sequence_parallel=True), "--sequence-parallel"),
        (Layout(transformer_impl="transformer_engine"), "--transformer-impl"),
    ],
)
def test_other_layouts_are_refused_by_name(layout, flag, tmp_path):
    save_tiny_t5(tmp_path, flan=True)
    with pytest.raises(InputError, match=f"^{flag}.* is not supported for an encoder-decoder"):
        load_generator(open_model(tmp_path), layout, None)


def test_an_encoder_decoder_is_refused_as_a_reconstructor(tmp_path):
    save_tiny_t5(tmp_path, flan=False)
    with pytest.raises(InputError, match="can only be a verbalizer"):
        open_model(tmp_path).architecture.up_to(1)
