from pathlib import Path

from tests.on_ranks import pytest_on_ranks


def test_the_batch_decoder_answers_as_hugging_face_and_the_engine_do(verbalizers, pytestconfig):
    pytest_on_ranks(1, Path(__file__).with_name("decoder_on_ranks.py"), verbalizers, pytestconfig)
