import os

import pytest
import torch
from hypothesis import settings

pytest_plugins = ["tests.text_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def verbalizers(tmp_path_factory):
    """A folder of tiny verbalizers, named `family-mode`."""
    from tests.tiny import FAMILIES
    from tests.verbalizers import save_verbalizer

    folder = tmp_path_factory.mktemp("verbalizers")
    for family in FAMILIES:
        for mode in ("replace", "add"):
            save_verbalizer(folder / f"{family}-{mode}", family, mode)
    return folder
