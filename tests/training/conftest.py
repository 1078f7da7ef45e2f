from types import SimpleNamespace

import pytest

from tests.tiny import save_tiny_data, save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    model = save_tiny_model(folder / "model")
    data = save_tiny_data(folder / "av_sft.parquet", base_model=str(model))
    flags = ["--nla-inject", "--nla-hf-model", model, "--nla-data", data]
    return SimpleNamespace(model=model, data=data, flags=flags)
