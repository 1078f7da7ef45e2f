"""Run by test_families.py: each model in each of its uses, against Hugging Face, by layout."""

import functools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file

from nla_megatron import Extractor
from nla_megatron.compat.devices import prepare_machine
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.generation.generator import Generator, load_generator
from nla_megatron.generation.requests import Decoding, Request
from nla_megatron.injection.sites import prompt_sites
from nla_megatron.kernels import paged_attention
from nla_megatron.kernels.rope import rotate_into_cache
from nla_megatron.models import token_batches
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.forward import run_forward
from nla_megatron.prompts.markers import encode_prompt
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.conversion import convert
from nla_megatron.weights.hugging_face_folder import read_tensors
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model
from nla_megatron.weights.weight_map import WeightMap
from tests.on_ranks import RANKS, one_rank_only, shared_folder
from tests.reference import block_output, load_reference
from tests.tiny import MORE_MODELS, VARIANTS, save_tiny_model, tiny_vectors
from tests.verbalizers import PROMPT, Reference, chat, engine_config

prepare_machine()

from nla_megatron.training.learner import Learner, Optimization  # noqa: E402
from nla_megatron.training.objectives import next_token  # noqa: E402
from nla_megatron.weights.pieces import pieces  # noqa: E402

FOLDER, V = shared_folder(), tiny_vectors(4)
TOKENS = torch.randint(2, 259, (2, 150), generator=torch.Generator().manual_seed(0))
"""Longer than any window, and than the positions that YaRN stretches."""

ALONE = Layout(dtype=torch.float32)
TP = replace(ALONE, tensor_model_parallel_size=2, sequence_parallel=True)
LAYOUTS = {
    "alone": ALONE,
    "local": replace(ALONE, transformer_impl="local"),
    "TP2+SP x PP2": replace(TP, pipeline_model_parallel_size=2),
    "TP2+SP x DP2": TP,
    "TP2+SP x EP2": replace(TP, expert_model_parallel_size=2),
    "TP4": replace(ALONE, tensor_model_parallel_size=4),  # more ranks than K/V heads
    "PP2 x EP2": replace(ALONE, pipeline_model_parallel_size=2, expert_model_parallel_size=2),
}
if RANKS == 1:
    SPECS = ["alone", "local"] if torch.cuda.is_available() else ["alone"]
    CASES = [(name, layout) for name in MORE_MODELS | VARIANTS for layout in SPECS]
else:
    CASES = [(name, "TP2+SP x PP2") for name in MORE_MODELS if name != "small gemma4"]
    CASES += [("small gemma4", "TP2+SP x DP2"), ("gemma4_text", "TP2+SP x EP2")]
    CASES += [("qwen3_moe", "TP2+SP x EP2"), ("qwen3_moe", "PP2 x EP2"), ("olmo2", "TP4")]
    CASES += [("qwen3_5_text", "TP4"), ("qwen3_5_moe_text", "TP2+SP x EP2")]
each_case = pytest.mark.parametrize(("name", "layout"), CASES)


def on_first_rank(function):
    """Hugging Face's side is the same on each rank, so one computes it, and once."""

    @functools.cache
    def shared(name):
        result = [function(name) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(result)
        return result[0]

    return shared


@on_first_rank
@torch.no_grad()
def their_logits(name):
    return load_reference(FOLDER / name)(TOKENS).logits


def logit_error(source, name, layout=ALONE):
    found = run_forward(load_model(source, layout), TOKENS)[..., :259].cpu()
    return (found - their_logits(name)).abs().max().item()


@each_case
def test_logits_are_hugging_faces_before_and_after_a_round_trip(name, layout):
    checkpoint, export = (FOLDER / f"{name} {layout} {way}" for way in ("in", "out"))
    convert(open_model(FOLDER / name), checkpoint, LAYOUTS[layout], None)
    convert(open_model(checkpoint), export, LAYOUTS[layout], None)
    errors = [
        logit_error(open_model(FOLDER / name), name, LAYOUTS[layout]),
        logit_error(open_model(checkpoint), name, LAYOUTS["local"]),
    ]
    print("logits", name, layout, errors)
    assert max(errors) <= 1e-4
    before, after = (load_file(f / "model.safetensors") for f in (FOLDER / name, export))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert torch.equal(their_logits(export.name), their_logits(name))


@one_rank_only
@pytest.mark.parametrize(
    ("name", "flags", "traits"),
    [
        ("gemma2", {"attn_logit_softcapping": None}, {}),
        ("gemma2", {}, {"logit_cap": None}),
        ("gemma2", {"window_size": (5, 0)}, {}),
        ("mistral", {"window_size": (9, 0)}, {}),
        ("qwen3_moe", {"moe_router_pre_softmax": True}, {}),
        ("yarn", {"rotary_scaling_factor": 1.0}, {}),
        ("yarn", {"softmax_scale": None}, {}),
        ("qwen3_5_text", {"rotary_percent": 1.0}, {}),
        ("phi3", {"window_size": (9, 0)}, {}),
        ("olmo3", {}, {"layer_options": {"sliding_rotary_base": 100.0}}),
    ],
    ids=str,
)
def test_each_feature_shows_in_the_logits(name, flags, traits):
    source = open_model(FOLDER / name)
    right = source.architecture
    wrong = replace(right, flags=right.flags | flags, traits=replace(right.traits, **traits))
    assert logit_error(replace(source, architecture=wrong), name) > 1e-2


@one_rank_only
def test_gemmas_layers_are_rebuilt_from_the_flags_that_the_first_releases_recorded():
    save_tiny_model(FOLDER / "gemma3_text", "gemma3_text")
    recorded = {
        "gemma2": {"nla_branch_norms": True},
        "gemma3_text": {"nla_gemma_sliding_rotary_base": 100.0},
    }
    for name, old in recorded.items():
        right = (source := open_model(FOLDER / name)).architecture
        flags = {flag: value for flag, value in right.all_flags.items() if "nla_layer" not in flag}
        rebuilt = replace(right, traits=Architecture.of_run(flags | old).traits)
        assert logit_error(replace(source, architecture=rebuilt), name) <= 1e-4


@one_rank_only
def test_experts_may_be_stored_in_one_tensor():
    stored = load_file(FOLDER / "stacked" / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored
    assert logit_error(open_model(FOLDER / "stacked"), "qwen3_moe") <= 1e-4


@on_first_rank
def their_block_output(name):
    return block_output(load_reference(FOLDER / name), TOKENS[0].tolist(), layer_of(name))


def layer_of(name):
    return 0 if name == "experts, unnormalised" else 2  # which cuts all of its experts off


@each_case
def test_extraction_is_a_hook_on_the_block(name, layout, monkeypatch):
    """Over several batches, of sequences that must not see one another."""
    monkeypatch.setattr(token_batches, "BATCH_TOKENS", 300)
    ids = TOKENS[0].tolist()
    positions = [[40, 3, 40], range(len(ids)), [], [0], [130], [110, 7], [100], [2]]
    with Extractor(FOLDER / name, layer=layer_of(name), **vars(LAYOUTS[layout])) as extractor:
        found = extractor.vectors_at([ids] * len(positions), positions)
    wanted = their_block_output(name)[[at for some in positions for at in some]]
    assert (found - wanted).norm() <= 1e-5 * wanted.norm()


def prompt_of(source):
    return encode_prompt(source.tokenizer, chat(PROMPT), source.sidecar)


@on_first_rank
def their_answers(name):
    reference = Reference(FOLDER / f"{name} verbalizer")
    return [reference.answer(chat(PROMPT), [vector], new=6) for vector in V[:2]]


@each_case
def test_greedy_answers_are_hugging_faces(name, layout):
    source = open_model(FOLDER / f"{name} verbalizer")
    has_experts = "num_experts" in source.architecture.flags
    # A step takes fewer tokens than a prompt has.
    options = EngineOptions(max_length=128, max_requests=4, max_tokens=64)
    with_engine = replace(options, config={} if has_experts else engine_config())
    generators = [load_generator(source, LAYOUTS[layout], source.sidecar, with_engine)]
    if RANKS == 1 and not has_experts:
        generators.append(Generator(generators[0].model, generators[0].tokenizer, options))
    requests = [Request(prompt_of(source), v[None]) for v in V[:2]]
    decoding = Decoding(temperature=0, max_new_tokens=6, log_probs=True)
    for found in (generator.generate(requests, decoding) for generator in generators):
        for completion, (ids, log_probs) in zip(found, their_answers(name), strict=True):
            assert completion.ids == ids
            assert completion.log_probs == pytest.approx(log_probs, abs=2e-3)
        assert found[0].log_probs != pytest.approx(found[1].log_probs, abs=4e-3)


@one_rank_only
@pytest.mark.skipif(torch.cuda.is_available(), reason="there, every answer comes from the kernels")
def test_the_gpus_kernels_give_the_same_answer_in_tritons_interpreter(monkeypatch):
    from nla_megatron.compat.fusion_seams import fused_caching

    name, calls = "gemma2, yarn", Counter()

    def counted(kernel, **options):
        return lambda *args, **more: calls.update([kernel]) or kernel(*args, **options, **more)

    in_triton = counted(paged_attention.attend_in_triton, decode=False)
    monkeypatch.setattr(paged_attention, "attend_in_torch", in_triton)
    source = open_model(FOLDER / f"{name} verbalizer")
    generator = load_generator(source, ALONE, source.sidecar, EngineOptions(config=engine_config()))
    decoding = Decoding(temperature=0, max_new_tokens=2, log_probs=True)
    with fused_caching(generator.model, counted(rotate_into_cache)):
        [found] = generator.generate([Request(prompt_of(source), V[:1])], decoding)
    ids, log_probs = their_answers(name)[0]
    assert (found.ids, len(calls)) == (ids[:2], 2)
    assert found.log_probs == pytest.approx(log_probs[:2], abs=2e-3)


def samples_for(source):
    prompt, random = prompt_of(source), np.random.default_rng(0)
    sites = prompt_sites(prompt, source.sidecar.marker)
    return [
        Sample(prompt + random.integers(2, 259, size).tolist(), len(prompt), sites, vector[None])
        for size, vector in zip((3, 9, 1, 14), V, strict=True)
    ]


@on_first_rank
def their_gradients(name):
    """Return the loss, and the gradients under the names that Hugging Face saves weights by."""
    reference, losses = Reference(FOLDER / name), []
    for sample in samples_for(open_model(FOLDER / name)):
        start, tokens = sample.prompt_length, torch.tensor(sample.tokens)
        with reference.embedded(sample.tokens, sample.vectors) as embeddings:
            logits = reference.model(inputs_embeds=embeddings).logits[0, start - 1 : -1]
        losses.append(F.cross_entropy(logits, tokens[start:], reduction="none"))
    (loss := torch.cat(losses).mean()).backward()
    for parameter in reference.model.parameters():
        parameter.data = parameter.grad
    reference.model.save_pretrained(folder := FOLDER / f"{name} gradients")
    return loss.item(), read_tensors(folder)


@each_case
def test_gradients_are_hugging_faces(name, layout):
    source = open_model(FOLDER / name)
    model, samples = load_model(source, LAYOUTS[layout], source.sidecar), samples_for(source)
    loss, theirs = their_gradients(name)
    learner = Learner(model, Optimization(lr=0.0, train_iters=1, micro_batch_size=2, clip_grad=0))
    assert learner.step(samples, next_token)["lm loss"] == pytest.approx(loss, rel=1e-5)

    weights, errors = WeightMap(source.architecture), {}
    for piece in pieces([model], lambda tensor: getattr(tensor, "main_grad", tensor)):
        whole = weights.to_megatron(piece.name, [theirs[n] for n in weights.names[piece.name]])
        wanted = whole[piece.where]
        size = whole.norm() + 1e-9  # an expert that no token chose has no gradient
        errors[piece.name] = (piece.data[: len(wanted)].cpu() - wanted).norm() / size
    by_rank = [None] * RANKS
    dist.all_gather_object(by_rank, errors)
    assert set().union(*by_rank) >= set(weights.names)
    worst = torch.stack([error for errors in by_rank for error in errors.values()]).max()
    print("gradients", name, layout, worst.item())
    assert worst < 1e-4


@one_rank_only
def test_a_delta_nets_projections_get_strides_that_fold_into_one_matrix_product():
    """Otherwise torch 2.11 reads a frozen weight once for each token."""
    model, seen = load_model(open_model(FOLDER / "qwen3_5_text"), ALONE), []
    block = model.decoder.layers[0].self_attention
    block.out_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    block.in_proj.register_forward_hook(
        lambda *call: call[2][0].register_hook(seen.append) and None
    )
    hidden = torch.randn(9, 1, model.config.hidden_size, device=block.out_norm.device)
    block(hidden.requires_grad_())[0].sum().backward()
    assert len(seen) == 2
    assert [x.stride() for x in seen] == [torch.empty(x.shape).stride() for x in seen]
