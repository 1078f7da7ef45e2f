"""Run by test_conversion.py: on one rank, and on each of four under TP2+SP x PP2."""

import functools
import json
from argparse import ArgumentParser
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from nla_megatron.cli import convert as command
from nla_megatron.compat.devices import prepare_machine
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.injection.plan import Plan, rescale
from nla_megatron.models.forward import run_forward
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.conversion import convert
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model
from tests.on_ranks import RANKS, one_rank_only, shared_folder
from tests.reference import blocks_of, injected, load_reference
from tests.tiny import FAMILIES, WIDTH, save_tiny_model, tiny_sidecar

prepare_machine()

from nla_megatron.weights import safetensors_io  # noqa: E402

SPLIT = Layout(tensor_model_parallel_size=2, pipeline_model_parallel_size=2, sequence_parallel=True)
OWN_PRECISION = Layout() if RANKS == 1 else SPLIT
LAYOUT = replace(OWN_PRECISION, dtype=torch.float32)

TOKENS = torch.randint(2, 259, (2, 13), generator=torch.Generator().manual_seed(0))
SITES = [(0, 6), (1, 7)]
"""On either side of the seam between two sequence-parallel shards."""
FOLDER = shared_folder()


def plan_of(vectors, shift=0):
    sites = torch.zeros_like(TOKENS, dtype=torch.bool)
    sites[tuple(zip(*SITES, strict=True))] = True
    return Plan.from_sites(sites.roll(shift, 1), vectors)


def error(found, wanted):
    return (found[..., : wanted.shape[-1]].cpu() - wanted).abs().max().item()


def logit_errors(source, name, mode, layout=LAYOUT):
    """Return the largest errors without a vector, with two, and with two in the wrong places."""
    model = load_model(source, layout, Sidecar(mode=mode, inject_layer=2))
    vectors = torch.randn(2, source.architecture.width, generator=torch.Generator().manual_seed(1))
    found = [run_forward(model, TOKENS, p) for p in (None, plan_of(vectors), plan_of(vectors, 1))]
    errors = [None]
    if dist.get_rank() == 0:
        with torch.no_grad():
            reference = load_reference(name)
            plain = reference(TOKENS).logits
            with injected(reference, TOKENS, SITES, vectors, mode, 2) as embeddings:
                wanted = reference(inputs_embeds=embeddings).logits
        errors = [list(map(error, found, (plain, wanted, wanted)))]
        print(name, mode, errors[0])
    dist.broadcast_object_list(errors)
    return errors[0]


def assert_equals_hugging_face(source, name, mode="add", layout=LAYOUT, tolerance=1e-4):
    plain, with_vectors, moved = logit_errors(source, name, mode, layout)
    assert max(plain, with_vectors) <= tolerance
    assert moved > 1e-2


@functools.cache
def imported(name):
    source = open_model(FOLDER / name)
    convert(source, FOLDER / f"{name} in", OWN_PRECISION, source.sidecar)
    return open_model(FOLDER / f"{name} in")


def exported(name):
    convert(imported(name), FOLDER / f"{name} out", OWN_PRECISION, imported(name).sidecar)
    return FOLDER / f"{name} out"


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same_tensors(found, wanted, **options):
    torch.testing.assert_close(tensors_in(found), tensors_in(wanted), rtol=0, atol=0, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_hugging_faces_with_and_without_injection(family):
    """Llama, Gemma and GPT-2 tie their embeddings, which two pipeline stages must both load."""
    assert_equals_hugging_face(open_model(FOLDER / family), FOLDER / family, "replace")
    assert_equals_hugging_face(imported(family), FOLDER / family, "add")


@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export_returns_the_same_tensors_and_model(family):
    assert_same_tensors(folder := exported(family), FOLDER / family)
    before, after = (load_reference(path)(TOKENS).logits for path in (FOLDER / family, folder))
    assert torch.equal(before, after)
    assert open_model(folder).tokenizer.encode("ω") == [258]


def test_shards_go_in_and_out_in_their_own_precision(monkeypatch):
    monkeypatch.setattr(safetensors_io, "SHARD_BYTES", 20_000)
    assert_same_tensors(folder := exported("sharded"), FOLDER / "sharded")
    assert {tensor.dtype for tensor in tensors_in(folder).values()} == {torch.bfloat16}
    assert all(len(list(f.glob("*.safetensors"))) > 2 for f in (folder, FOLDER / "sharded"))
    assert_equals_hugging_face(open_model(folder), folder)


def test_a_multimodal_gemma_gives_its_text_model():
    assert_equals_hugging_face(open_model(FOLDER / "multimodal"), FOLDER / "gemma3_text")
    assert_same_tensors(folder := exported("multimodal"), FOLDER / "gemma3_text")
    assert type(load_reference(folder)).__name__ == "Gemma3ForCausalLM"


@one_rank_only
def test_a_stored_head_is_kept_though_the_config_calls_it_tied():
    assert_equals_hugging_face(imported("own head"), FOLDER / "own head")
    assert_same_tensors(exported("own head"), FOLDER / "own head")


def rewritten(folder, family, config=(), **options):
    """Return a tiny model's folder and tensors, with `config` written over its config."""
    file = save_tiny_model(folder, family, **options) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | dict(config)))
    return folder, {name: tensor.clone() for name, tensor in tensors_in(folder).items()}


@one_rank_only
@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_the_ones_read(name):
    """They have a head of their own, which the tied config and model.safetensors do not show."""
    folder, tensors = rewritten(FOLDER / name, "llama", {"transformers_weights": name})
    tensors["lm_head.weight"] = torch.randn(259, WIDTH) / 10
    tensors["model.norm.weight"] *= 2
    save_file(tensors, folder / "tuned.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "tuned.safetensors")}
    (folder / "tuned.safetensors.index.json").write_text(json.dumps(index))
    assert torch.equal(load_reference(folder).lm_head.weight, tensors["lm_head.weight"])
    assert_equals_hugging_face(open_model(folder), folder)
    assert_equals_hugging_face(imported(name), exported(name))
    assert_equals_hugging_face(imported(name), folder)


@one_rank_only
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_a_tied_model_may_store_only_its_head(family, tmp_path):
    folder, tensors = rewritten(tmp_path, family)
    [embedding] = [name for name in tensors if "embed_tokens" in name or "wte" in name]
    tensors["lm_head.weight"] = tensors.pop(embedding)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_equals_hugging_face(open_model(folder), FOLDER / family)
    cut = [load_model(open_model(path), LAYOUT, up_to=1) for path in (folder, FOLDER / family)]
    assert torch.equal(*(run_forward(model, TOKENS) for model in cut))

    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"lacks the tensor (embed_tokens|wte)"):
        load_model(open_model(folder), LAYOUT)


@one_rank_only
@pytest.mark.parametrize(("family", "slides"), [("llama", False), ("qwen2", True), ("qwen3", True)])
def test_a_window_is_applied_only_where_transformers_applies_it(family, slides):
    window = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 3}
    name = f"{family} with a window"
    folder, _ = rewritten(FOLDER / name, family, window | {"use_sliding_window": True})
    assert_equals_hugging_face(open_model(folder), folder)
    with_window, without = (load_reference(f)(TOKENS).logits for f in (folder, FOLDER / family))
    assert torch.equal(with_window, without) != slides
    # transformers' K/V cache would obey a window that the model does not.
    assert ("layer_types" in (exported(name) / "config.json").read_text()) == slides


def test_gemma_scales_every_embedding_but_the_sites():
    model, seen = load_model(open_model(FOLDER / "16 wide"), LAYOUT, Sidecar(mode="replace")), []
    if model.pre_process:
        model.embedding.register_forward_hook(lambda _, ids, out: seen.append(out.cpu()))
    vectors = rescale(torch.arange(32.0).view(2, 16), 10)
    run_forward(model, TOKENS, plan_of(vectors))

    wanted = 4 * tensors_in(FOLDER / "16 wide")["model.embed_tokens.weight"][TOKENS]
    wanted[tuple(zip(*SITES, strict=True))] = vectors
    if model.pre_process:
        mine = wanted.transpose(0, 1).split(len(seen[0]))[model.pg_collection.tp.rank()]
        assert torch.equal(seen[0][: len(mine)], mine)


def test_a_reconstructor_goes_in_and_out_without_rounding_its_value_head():
    base, hidden = load_reference(FOLDER / "reconstructor"), []
    blocks_of(base)[2].register_forward_hook(lambda _, inputs, out: hidden.append(out))
    base(TOKENS)
    wanted = hidden[0] @ tensors_in(FOLDER / "reconstructor")["weight"].T
    for source in (open_model(FOLDER / "reconstructor"), imported("reconstructor")):
        assert error(run_forward(load_model(source, LAYOUT), TOKENS), wanted) <= 1e-4

    folder = exported("reconstructor")
    assert_same_tensors(folder, FOLDER / "reconstructor", check_dtype=False)
    assert list(load_file(folder / "value_head.safetensors")) == ["weight"]
    assert load_reference(folder).config.num_hidden_layers == 3
    assert load_sidecar(folder) == load_sidecar(FOLDER / "reconstructor")


def test_the_first_blocks_of_a_checkpoint_load_alone():
    found = run_forward(load_model(imported("qwen2"), LAYOUT, up_to=1), TOKENS)
    wanted = load_reference(FOLDER / "qwen2")(TOKENS, output_hidden_states=True).hidden_states[2]
    assert error(found, wanted) <= 1e-4


def test_blocks_that_split_unevenly_convert_and_load_under_another_layout():
    assert_same_tensors(exported("five blocks"), FOLDER / "five blocks")
    other = Layout(pipeline_model_parallel_size=RANKS, dtype=torch.float32)
    for layout in (LAYOUT, other):
        assert_equals_hugging_face(imported("five blocks"), FOLDER / "five blocks", layout=layout)


def run_command(*arguments):
    command.add_arguments(parser := ArgumentParser())
    command.run(parser.parse_args(list(map(str, arguments))))


@one_rank_only
def test_the_command_records_its_flags_and_changes_precision_when_asked(tmp_path):
    save_sidecar(tiny_sidecar(kind="model", marker=None), file := tmp_path / "typed.yaml")
    flags = ["--nla-sidecar", file, "--nla-mode", "add", "--nla-inject-layer", "2"]
    run_command(FOLDER / "llama", tmp_path / "in", *flags)
    run_command(tmp_path / "in", tmp_path / "out", "--bf16")
    sidecar = load_sidecar(tmp_path / "out")
    assert (sidecar.role, sidecar.mode, sidecar.inject_layer) == ("av", "add", 2)
    assert (sidecar.d_model, sidecar.marker) == (WIDTH, tiny_sidecar().marker)
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "out").values()} == {torch.bfloat16}
    with pytest.raises(InputError, match="already exists"):
        run_command(tmp_path / "in", tmp_path / "out")
    with pytest.raises(InputError, match="gives extract_layer as 1, but"):
        run_command(FOLDER / "reconstructor", tmp_path / "ar", "--nla-extract-layer", "1")


@one_rank_only
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_key_value_heads": 1}, r"q_proj.* is \[64, 32\], but .* \[48, 32\]"),
        ({"intermediate_size": 40}, r"mlp.* is \[96, 32\], but .* \[80, 32\]"),
        ({"num_hidden_layers": 5}, "lacks the tensor layers.4"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_refused_and_leave_nothing(
    change, cause, tmp_path
):
    config = save_tiny_model(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        run_command(tmp_path / "model", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.pretrained
@pytest.mark.parametrize("mode", ["replace", "add"])
def test_pretrained_gpt2_equals_hugging_faces(mode):
    name = "openai-community/gpt2"
    # Its logits are about 100, where Hugging Face's own two attention kernels differ by 2.5e-4.
    assert_equals_hugging_face(open_model(name), name, mode, tolerance=1e-3)


@pytest.mark.pretrained
@pytest.mark.parametrize("mode", ["replace", "add"])
def test_pretrained_smollm2_equals_hugging_faces(mode):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # Its 9 heads do not split in two, so its 30 blocks split in four.
    layout = Layout(pipeline_model_parallel_size=RANKS, dtype=torch.float32)
    assert_equals_hugging_face(open_model(name), name, mode, layout)
