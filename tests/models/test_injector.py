from pathlib import Path

from tests.on_ranks import pytest_on_ranks


def test_the_hooks_on_two_tensor_parallel_ranks(tmp_path, pytestconfig):
    pytest_on_ranks(2, Path(__file__).with_name("injector_on_ranks.py"), tmp_path, pytestconfig)
