import pytest

from tests.rl.toy_pair import save_pair


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return save_pair(tmp_path_factory.mktemp("pair"))
