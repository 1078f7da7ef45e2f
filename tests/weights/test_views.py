from pathlib import Path

import pytest

from tests.on_ranks import pytest_on_ranks


@pytest.mark.parametrize("ranks", [1, 2])
def test_views_of_one_base_equal_models_of_their_own(ranks, tmp_path, pytestconfig):
    pytest_on_ranks(ranks, Path(__file__).with_name("views_on_ranks.py"), tmp_path, pytestconfig)
