import pytest
import yaml

from nla_megatron.data.hub import split_revision
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.tokenizing import load_tokenizer
from nla_megatron.weights.model_source import open_model
from tests.hub import serving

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


GATED = "Access to model org/model is restricted. You must be authenticated. Please log in."


@pytest.mark.parametrize("load", [open_model, load_tokenizer])
@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", GATED),
        (403, "GatedRepo", "Your request to access model org/model is awaiting a review."),
        (401, "", "Invalid credentials in Authorization header"),
        (403, "", "Please enable access to public gated repositories in your token settings."),
    ],
)
def test_the_hubs_refusal_keeps_its_own_advice(load, status, code, message, tmp_path):
    with serving(tmp_path, tmp_path / "cache") as hub:
        hub.refusal = status, {"X-Error-Code": code, "X-Error-Message": message}, b""
        with pytest.raises(InputError, match=message) as refused:
            load("org/model")
    assert "\n" not in str(refused.value)


@pytest.mark.pretrained
def test_a_model_and_its_tokenizer_come_from_the_revision_or_not_at_all():
    folder = open_model(MODEL).hf_folder
    pinned = f"{MODEL}@{folder.name}"
    assert (open_model(pinned).hf_folder, open_model(pinned).lasting_name) == (folder, pinned)
    assert load_tokenizer(pinned).name_or_path == str(folder)
    for load in (open_model, load_tokenizer):
        with pytest.raises(InputError, match="@no-such-tag is not a folder"):
            load(f"{MODEL}@no-such-tag")
