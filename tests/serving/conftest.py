import pytest

from tests.serving.support import save_verbalizer
from tests.tiny import FAMILIES


@pytest.fixture(scope="session")
def verbalizers(tmp_path_factory):
    """A folder of tiny verbalizers, named `family-mode`."""
    folder = tmp_path_factory.mktemp("verbalizers")
    for family in FAMILIES:
        for mode in ("replace", "add"):
            save_verbalizer(folder / f"{family}-{mode}", family, mode)
    return folder
