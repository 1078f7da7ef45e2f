"""The three roles side by side in one process, at a size whose memory can be seen."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.prompts.markers import choose_marker
from nla_megatron.prompts.templates import DEFAULT_AV_TEMPLATE
from nla_megatron.weights.model_source import open_model
from tests.launch import python
from tests.reference import load_reference
from tests.roles import one_process
from tests.tiny import save_tiny_model

LAYER = 2
MODELS = [
    pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.pretrained),
    pytest.param("random", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=MODELS)
def study(request, tmp_path_factory):
    """The base model also stands in for its own verbalizer and reconstructor."""
    folder, base = tmp_path_factory.mktemp("study"), request.param
    if base == "random":
        shape = {"hidden_size": 1024, "intermediate_size": 16384, "num_attention_heads": 8}
        base = str(save_tiny_model(folder / "base", "qwen2", **shape))
    source = open_model(base)
    for role in ("av", "ar"):
        (folder / role).mkdir()
        for file in source.hf_folder.iterdir():
            (folder / role / file.name).symlink_to(file.resolve())
    char, marker = choose_marker(source.tokenizer, DEFAULT_AV_TEMPLATE)
    fields = {"marker": marker, "injection_char": char, "av_template": DEFAULT_AV_TEMPLATE}
    save_sidecar(Sidecar(kind="model", injection_scale=3.0, **fields), folder / "av")
    head = {"weight": torch.eye(source.architecture.width)}
    save_file(head, folder / "ar" / "value_head.safetensors")
    models = base, folder / "av", folder / "ar"
    done = python(one_process.__file__, *models, LAYER, folder / "report.pt")
    assert "Fetching" not in done.stderr
    return base, torch.load(folder / "report.pt")


def test_another_order_gives_the_same_results_and_no_weights_are_loaded_twice(study):
    _, report = study
    (vectors, texts, cosines), again = report["first"], report["second"]
    assert (vectors.tolist(), texts, cosines.tolist()) == (
        again[0].tolist(),
        again[1],
        again[2].tolist(),
    )
    assert len(set(texts)) > 1
    assert list(report["loads"].values()) == [1, 1, 1]


def test_the_vectors_of_a_text_and_of_a_chat_are_hugging_faces_hidden_states(study):
    base, report = study
    model, tokenizer = load_reference(base), transformers.AutoTokenizer.from_pretrained(base)
    chat = tokenizer.apply_chat_template(one_process.CHAT)["input_ids"]
    for found, ids in [
        (report["first"][0], tokenizer.encode(one_process.TEXT)),
        (report["chat"], chat),
    ]:
        wanted = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[LAYER + 1][0]
        errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
        print(f"worst relative error: {errors.max():.1e}")
        assert errors.max() < 1e-4


def test_closing_gives_the_memory_back(study):
    before, held, after = (size / 2**20 for size in study[1]["memory"])
    print(f"MiB: {before:.0f} before, {held:.0f} with the three, {after:.0f} after closing")
    # What stays is the tokenizers and the libraries' own buffers. One model is 500 MiB or more.
    assert held - before > 1200
    assert after - before < 300


FIRST_ROLE = """
import gc, sys
from nla_megatron import Extractor

with Extractor(sys.argv[1], layer=1, generates=True) as extractor:
    list(extractor.stream("Some text.", max_new_tokens=2))
print(sum(type(thing).__name__ == "GPTModel" for thing in gc.get_objects()))
"""


def test_the_role_that_imports_megatron_is_freed_like_any_other(tmp_path):
    assert python("-c", FIRST_ROLE, save_tiny_model(tmp_path), cold=True).stdout.split() == ["0"]
