from pathlib import Path

from tests.on_ranks import pytest_on_ranks


def test_a_model_in_fp8_is_near_the_exact_one_and_says_what_it_is(tmp_path, pytestconfig):
    pytest_on_ranks(1, Path(__file__).with_name("fp8_on_ranks.py"), tmp_path, pytestconfig)
