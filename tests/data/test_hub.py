import pytest
import yaml

from nla_megatron.data.hub import split_revision
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.tokenizing import load_tokenizer
from nla_megatron.weights.model_source import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_only_a_hub_name_has_a_revision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run@2").mkdir()
    assert split_revision("org/model@refs/pr/1") == ("org/model", "refs/pr/1")
    for name in ("org/model", "run@2", "/runs/gone@2"):
        assert split_revision(name) == (name, None)


@pytest.mark.parametrize("kind", ["dataset", "model"])
def test_a_sidecar_keeps_the_revision_apart_from_the_name_that_other_tools_load(tmp_path, kind):
    save_sidecar(Sidecar(kind=kind, base_model="org/model@v1"), file := tmp_path / "a.yaml")
    assert yaml.safe_load(file.read_text())["extraction"]["base_model"] == "org/model"
    assert load_sidecar(file).base_model == "org/model@v1"


@pytest.mark.pretrained
def test_a_model_and_its_tokenizer_come_from_the_revision_or_not_at_all():
    folder = open_model(MODEL).hf_folder
    pinned = f"{MODEL}@{folder.name}"
    assert (open_model(pinned).hf_folder, open_model(pinned).lasting_name) == (folder, pinned)
    assert load_tokenizer(pinned).name_or_path == str(folder)
    for load in (open_model, load_tokenizer):
        with pytest.raises(InputError, match="@no-such-tag is not a folder"):
            load(f"{MODEL}@no-such-tag")
