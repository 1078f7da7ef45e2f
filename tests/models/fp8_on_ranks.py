"""Run by test_fp8.py."""

import numpy as np
import pytest
import torch

from nla_megatron import NLA, Extractor, cli
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.forward import run_forward
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model
from tests.adapters import load_adapter, save_adapter, save_easy_reconstructor
from tests.reference import blocks_of
from tests.tiny import AR_TEMPLATE, WIDTH, save_tiny_model, tiny_vectors
from tests.verbalizers import save_verbalizer

FP8 = torch.float8_e4m3fn
TOKENS = torch.randint(2, 259, (2, 40), generator=torch.Generator().manual_seed(0))


def rounded(values):
    scales = values.abs().amax(-1, keepdim=True) / 448
    return (values / scales).to(FP8).float() * scales


def error(found, wanted):
    return ((found.float().cpu() - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text"])
@torch.no_grad()
def test_logits_are_those_of_hugging_face_with_merged_and_rounded_layers(family, tmp_path):
    base = save_tiny_model(tmp_path / "base", family, initializer_range=0.1)
    save_adapter(adapter := tmp_path / "adapter", base)
    ours = load_model(open_model(adapter, fp8=True), Layout())
    theirs = load_adapter(adapter, base).merge_and_unload()
    exact = theirs(TOKENS).logits
    for layer in blocks_of(theirs).modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(rounded(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    found, wanted = run_forward(ours, TOKENS)[..., : exact.shape[-1]], theirs(TOKENS).logits

    assert {w.dtype for w in ours.decoder.parameters() if w.ndim == 2} == {FP8}
    print(family, error(found, wanted), error(found, exact), error(wanted, exact))
    # On a GPU, bf16 decides which way many values round, so only the error's size is the same.
    assert error(found, exact) == pytest.approx(error(wanted, exact), rel=0.3)
    assert torch.cuda.is_available() or error(found, wanted) < error(found, exact) / 3


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    base = save_verbalizer(folder / "base", "qwen2")
    save_adapter(folder / "av", base)
    save_easy_reconstructor(folder / "ar", base)
    save_sidecar(
        Sidecar(d_model=WIDTH, ar_template=AR_TEMPLATE, base_model=str(base)), folder / "ar"
    )
    return folder / "av", folder / "ar", base


def test_the_pair_is_quantized_and_its_subject_stays_exact_though_it_is_their_base(pair):
    av, ar, base = pair
    with NLA(av, ar, base_model=base, fp8=True) as nla, Extractor(base, layer=2) as alone:
        assert torch.equal(nla.extractor.extract("Text.").vectors, alone.extract("Text.").vectors)
        for model in (nla.verbalizer._loaded.model, nla.reconstructor._loaded):
            assert model.decoder.layers[0].mlp.linear_fc1.weight.dtype == FP8
        assert len(nla.read("Text.", max_new_tokens=4).to_pandas().cosine.dropna()) == 5


def test_a_result_says_that_it_is_from_fp8_and_is_never_taken_for_an_exact_one(pair):
    av, ar, base = pair
    np.save(vectors := base.with_name("vectors.npy"), tiny_vectors(3))
    command = f"explain {av} {vectors} --reconstructor {ar} --max-new-tokens 4 --nla-fp8"
    cli.main([*command.split(), "--output", str(base.with_name("said.jsonl"))])
    assert "fp8: true" in base.with_name("said.jsonl.nla_meta.yaml").read_text()
    assert open_model(av, fp8=True).checksum != open_model(av).checksum


@pytest.mark.parametrize(
    ("family", "layout", "cause"),
    [
        ("qwen3_moe", {}, "a model with experts"),
        ("llama", {"tensor_model_parallel_size": 2}, "tensor parallelism"),
        ("llama", {"transformer_impl": "transformer_engine"}, "Transformer Engine"),
    ],
)
def test_what_fp8_cannot_take_is_refused_before_any_weights_load(family, layout, cause, tmp_path):
    source = open_model(save_tiny_model(tmp_path, family), fp8=True)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match=f"--nla-fp8 does not work with {cause}"):
        load_model(source, Layout(**layout))
