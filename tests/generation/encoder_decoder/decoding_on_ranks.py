"""Run by test_encoder_decoder.py, on each rank of one tensor-parallel group."""

import functools
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from nla_megatron.compat.devices import device, prepare_machine
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InjectionError, InputError
from nla_megatron.generation.encoder_decoder import batch_generator as generator_module
from nla_megatron.generation.encoder_decoder.decoder_cache import Cache, Half
from nla_megatron.generation.generator import load_generator
from nla_megatron.generation.requests import Decoding, Request
from nla_megatron.injection.plan import Plan, rescale
from nla_megatron.injection.sites import Marker, prompt_sites
from nla_megatron.models.builder import Blueprint, build_model
from nla_megatron.models.megatron_args import megatron_args
from nla_megatron.prompts.markers import choose_marker, encode_prompt
from nla_megatron.prompts.templates import av_prompt
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.conversion import convert
from nla_megatron.weights.loading import load_model, load_weights
from nla_megatron.weights.model_source import open_model
from tests.generation.encoder_decoder.t5 import END_IDS, greedy, load_t5, source_inputs
from tests.on_ranks import RANKS, one_rank_only, several_ranks_only, shared_folder
from tests.tiny import WIDTH

prepare_machine()

from megatron.core.models.T5 import t5_spec  # noqa: E402

from nla_megatron.generation.encoder_decoder.cached_decoding import decode, prepare  # noqa: E402
from nla_megatron.generation.encoder_decoder.stepper import Stepper  # noqa: E402
from nla_megatron.models.t5_model import build_t5, decoder_spec  # noqa: E402

LAYOUT = Layout(tensor_model_parallel_size=RANKS, dtype=torch.float32)
VOCABULARY = 259
PROMPTS = [[9, 5, 6, 7, 20, 1], [30, 31, 32, 33, 5, 6, 6, 7, 34, 35, 1], [40, 6, 1]]
SITES = [(0, 2), (1, 5), (1, 6)]
VECTORS = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(0))
BY_PROMPT = list(VECTORS.split([1, 2, 0]))
ABSOLUTE = {
    "position_embedding_type": "learned_absolute",
    "max_position_embeddings": 64,
    "seq_length": 64,
    "add_bias_linear": True,
    "softmax_scale": None,
    "nla_output_scale": None,
    "init_method_std": 0.1,
}
"""A T5 as Megatron pretrains it: learned positions, biases and scaled scores."""


def source(kind):
    return open_model(shared_folder() / kind)


@functools.cache
def model_of(kind):
    if kind != "absolute":
        return load_model(source(kind), LAYOUT)
    model = build_model(Blueprint(source("original").architecture, LAYOUT, flags=ABSOLUTE))
    model.load_state_dict(stock_model().state_dict(), strict=False)
    return model


@functools.cache
def stock_model():
    from megatron.core.process_groups_config import ProcessGroupCollection

    args = megatron_args(source("original").architecture, LAYOUT, **ABSOLUTE)
    torch.manual_seed(0)
    model = build_t5(
        args,
        ProcessGroupCollection.use_mpu_process_groups(),
        encoder=t5_spec.get_t5_encoder_with_local_block_spec(args.num_layers),
        decoder=t5_spec.get_t5_decoder_with_local_block_spec(args.decoder_num_layers),
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter += 0.1 * torch.randn(parameter.shape).to(parameter)
    return model.to(device()).eval()


def batch():
    sources = torch.tensor([p + [0] * (11 - len(p)) for p in PROMPTS], device=device())
    return sources, sources == 0


def random_tokens(rows, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (rows, length), generator=generator).to(device())


def new_cache(model, **options):
    return Cache.empty(model, prepare(model, *batch()), **options)


@torch.no_grad()
def uncached(model, tokens, padding=None):
    """Megatron's own forward pass, with each source repeated for its rows."""
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region as gather

    rows, length = tokens.shape
    sources, pads = (part.repeat_interleave(rows // len(PROMPTS), 0) for part in batch())
    padding = tokens < 0 if padding is None else padding
    future = torch.ones(length, length, dtype=torch.bool, device=device()).triu(1)
    pads = pads[:, None, None]
    masks = pads, future | padding[:, None, None], pads
    return gather(model(sources, tokens, *masks), model.tp_group)


def error(found, wanted):
    return (found.cpu()[..., :VOCABULARY] - wanted.cpu()[..., :VOCABULARY]).abs().max().item()


@pytest.mark.parametrize("kind", ["flan", "original", "absolute"])
@settings(max_examples=8 if RANKS > 1 else 30)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    capacity=st.integers(1, 12),
    samples=st.integers(1, 3),
    pad_share=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 1000),
)
def test_cached_logits_equal_uncached_for_any_chunks(
    kind, sizes, capacity, samples, pad_share, seed
):
    model, tokens = model_of(kind), random_tokens(3 * samples, sum(sizes), seed)
    padding = random_tokens(*tokens.shape, seed + 1) < pad_share * VOCABULARY
    cache = new_cache(model, samples=samples, capacity=capacity)
    chunks = zip(tokens.split(sizes, 1), padding.split(sizes, 1), strict=True)
    cached = torch.cat([decode(cache, *chunk) for chunk in chunks], dim=1)
    # With learned positions, the uncached pass is on Megatron's own attention layers.
    wanted = uncached(stock_model() if kind == "absolute" else model, tokens, padding)
    assert cache.length == sum(sizes)
    assert padding.all() or error(cached[~padding], wanted[~padding]) <= 1e-5


@pytest.mark.parametrize("kind", ["flan", "original"])
@pytest.mark.parametrize("mode", ["replace", "add"])
def test_injected_logits_equal_hugging_faces_and_a_moved_site_does_not(kind, mode):
    model = load_model(source(kind), LAYOUT, Sidecar(mode=mode, inject_layer=0))
    reference = load_t5(shared_folder() / kind)
    (sources, pads), tokens = batch(), random_tokens(3, 30)
    padding = torch.zeros_like(tokens, dtype=torch.bool)
    padding[1, 3:6] = True
    sites = torch.zeros_like(pads)
    sites[tuple(zip(*SITES, strict=True))] = True
    with source_inputs(reference, PROMPTS, SITES, VECTORS, mode, 0) as inputs:
        decoder = {"decoder_input_ids": tokens.cpu(), "decoder_attention_mask": ~padding.cpu()}
        wanted = reference(**inputs, **decoder).logits

    def logits(sites):
        memory = prepare(model, sources, pads, Plan.from_sites(sites, VECTORS))
        return decode(Cache.empty(model, memory), tokens, padding)

    assert error(logits(sites), wanted) <= 1e-4
    assert error(logits(sites.roll(1, 1)), wanted) > 1e-2


@pytest.mark.parametrize("capacity", [4, 32], ids=["while growing", "in place"])
def test_a_chunk_that_fails_in_a_middle_layer_leaves_the_cache_as_it_was(capacity):
    model, tokens = model_of("flan"), random_tokens(3, 9)
    cache = new_cache(model, capacity=capacity)
    decode(cache, tokens[:, :3])
    before = cache.past.keys_values.clone(), cache.past.padding.clone()

    def fail(*unused):
        raise torch.OutOfMemoryError

    with (
        model.embedding.register_forward_hook(lambda _, ids, out: out * torch.nan),
        model.decoder.layers[1].mlp.register_forward_hook(fail),
        pytest.raises(torch.OutOfMemoryError),
    ):
        decode(cache, tokens[:, 3:], tokens[:, 3:] > 100)

    assert cache.length == 3
    assert torch.equal(cache.past.keys_values, before[0])
    assert torch.equal(cache.past.padding, before[1])
    retried = torch.cat([decode(cache, part) for part in tokens[:, 3:].split([2, 4], 1)], dim=1)
    assert error(retried, uncached(model, tokens)[:, 3:]) <= 1e-5


def test_the_memory_holds_this_ranks_heads_once_and_is_never_written():
    model = model_of("flan")
    memory = prepare(model, *batch())
    before = memory.keys_values.clone()
    cache = Cache.empty(model, memory, samples=4, capacity=2)

    def fail(*unused):
        raise AssertionError("a decode step went back to the source")

    with (
        model.encoder.register_forward_hook(fail),
        model.decoder.layers[0].cross_attention.linear_kv.register_forward_hook(fail),
    ):
        decode(cache, random_tokens(12, 5))
    assert cache.memory is memory
    assert memory.keys_values.shape == (3, 2, len(PROMPTS), 4 // RANKS, 11, 16)
    assert torch.equal(memory.keys_values, before)


@several_ranks_only
@pytest.mark.parametrize("whole", ["self", "cross"])
def test_self_and_cross_attention_may_use_separate_groups(whole):
    usual, flan, tokens = model_of("flan"), source("flan"), random_tokens(3, 7)
    alone, _ = dist.new_subgroups(1)
    spec = decoder_spec(3, **{f"{whole}_group": alone})
    model = build_t5(megatron_args(flan.architecture, LAYOUT), usual.pg_collection, decoder=spec)
    load_weights([model.to(device()).eval()], flan, flan.architecture)
    cache = new_cache(model)
    heads = {"self": cache.past.keys_values.shape[3], "cross": cache.memory.keys_values.shape[3]}
    assert heads == {"self": 2, "cross": 2} | {whole: 4}
    cached = torch.cat([decode(cache, part) for part in tokens.split([3, 1, 3], 1)], dim=1)
    assert error(cached, uncached(usual, tokens)) <= 1e-5


@pytest.mark.parametrize("half", ["memory", "past"])
@pytest.mark.parametrize(
    ("axis", "what"), [(0, "layers"), (2, "batch"), (3, "heads"), (4, "capacity"), (5, "channels")]
)
def test_a_half_of_the_wrong_shape_is_refused_by_what_differs(half, axis, what):
    cache = new_cache(model_of("flan"))
    halves = {"memory": cache.memory, "past": cache.past}
    halves[half] = replace(halves[half], keys_values=halves[half].keys_values.narrow(axis, 0, 1))
    with pytest.raises(ValueError, match=f"{what}: the {half} has 1, but"):
        Cache(cache.model, **halves)


def test_halves_and_chunks_that_disagree_with_each_other_are_refused():
    cache = new_cache(model_of("absolute"), capacity=8)
    two_rows = Half(cache.past.keys_values[:, :, :2], cache.past.padding[:2])
    with pytest.raises(ValueError, match=r"batch of 2 rows .* 3 sources"):
        Cache(cache.model, cache.memory, two_rows)
    with pytest.raises(ValueError, match=r"9 tokens .* capacity of 8"):
        Cache(cache.model, cache.memory, cache.past, 9)
    with pytest.raises(ValueError, match="the chunk has 2 rows, but the cache has 3"):
        decode(cache, random_tokens(2, 1))
    with pytest.raises(ValueError, match="64 learned positions"):
        decode(cache, random_tokens(3, 65))
    with pytest.raises(ValueError, match="padding must be bool"):
        decode(cache, random_tokens(3, 2), random_tokens(3, 2))
    assert cache.length == 0


@pytest.mark.parametrize("kind", ["flan", "absolute"])
def test_steps_equal_the_uncached_pass_and_a_gpu_captures_once_for_each_capacity(kind):
    model, first = model_of(kind), random_tokens(3, 1)
    cache, seen = new_cache(model, capacity=4), torch.zeros(20, 3, VOCABULARY, device=device())

    def pick(logits, positions):
        seen.index_copy_(0, positions[:1], logits[None, :, :VOCABULARY])
        return logits[:, :VOCABULARY].argmax(-1)

    step = Stepper(cache, first[:, 0], pick)
    tokens = torch.cat([first, *(step()[:, None] for _ in range(20))], dim=1)
    assert error(seen.transpose(0, 1), uncached(model, tokens[:, :-1])) <= 1e-5
    assert (cache.length, cache.past.capacity) == (20, 32)
    assert step.captures == (4 if torch.cuda.is_available() else 0)


@pytest.mark.parametrize("kind", ["flan", "original"])
def test_import_then_export_returns_the_same_tensors_and_model(kind):
    original, imported, exported = (shared_folder() / f"{kind}{end}" for end in ("", "-m", "-hf"))
    convert(open_model(original), imported, LAYOUT, None)
    # At another tensor-parallel size, and so with another padding of the vocabulary.
    convert(open_model(imported), exported, Layout(), None)
    before, after = (load_file(folder / "model.safetensors") for folder in (original, exported))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    inputs = {
        "input_ids": random_tokens(2, 5).cpu(),
        "decoder_input_ids": random_tokens(2, 4).cpu(),
    }
    assert torch.equal(load_t5(exported)(**inputs).logits, load_t5(original)(**inputs).logits)


def sidecar(mode, **fields):
    settled = {"injection_scale": 9.0} if mode == "replace" else {"inject_layer": 1}
    return Sidecar(**{"mode": mode, "marker": Marker(6, 5, 7)} | settled | fields)


@functools.cache
def generator_of(mode):
    return load_generator(source("flan"), LAYOUT, mode and sidecar(mode))


def requests_of(prompts, vectors=None):
    arrays = [None] * len(prompts) if vectors is None else [part.numpy() for part in vectors]
    return [Request(*pair) for pair in zip(prompts, arrays, strict=True)]


def answers(generator, prompts, vectors=None, samples=1, **decoding):
    done = generator.generate(requests_of(prompts, vectors), Decoding(**decoding), samples=samples)
    return [completion.answer_ids for completion in done]


def test_a_stream_has_one_turn_with_every_answer():
    requests, decoding = requests_of([[5, 6, 1], [7, 1]]), Decoding(temperature=0, max_new_tokens=3)
    [turn] = generator_of(None).stream(requests, decoding)
    assert turn == dict(enumerate(generator_of(None).generate(requests, decoding)))


def test_a_completion_has_the_models_log_probs_and_says_why_it_stopped():
    decoding = Decoding(temperature=2.0, max_new_tokens=12, seed=0, log_probs=True)
    done = generator_of(None).generate(requests_of(PROMPTS), decoding, samples=4)
    reference = load_t5(shared_folder() / "flan")
    for row, completion in enumerate(done):
        labels = torch.tensor([completion.ids])
        logits = reference(torch.tensor([PROMPTS[row // 4]]), labels=labels).logits[0]
        wanted = logits.log_softmax(-1).gather(1, labels.T).flatten().tolist()
        assert completion.log_probs == pytest.approx(wanted, abs=1e-4)
        assert (completion.ids[-1] in END_IDS) == (completion.finish_reason == "stop")
    assert {completion.finish_reason for completion in done} == {"stop", "length"}


@pytest.mark.parametrize("mode", [None, "replace", "add"])
def test_greedy_rows_equal_hugging_faces_and_end_at_different_times(mode, monkeypatch):
    monkeypatch.setattr(generator_module, "FIRST_CAPACITY", 2)
    injection = (SITES, rescale(VECTORS, 9.0), mode) if mode else ()
    wanted = greedy(load_t5(shared_folder() / "flan"), PROMPTS, *injection, limit=21)
    vectors = BY_PROMPT if mode else None
    assert answers(generator_of(mode), PROMPTS, vectors, temperature=0, max_new_tokens=21) == wanted
    assert len({len(row) for row in wanted}) > 1


def test_a_seed_gives_the_same_samples_however_prompts_are_batched(monkeypatch):
    def generate(prompts=PROMPTS, vectors=BY_PROMPT, **options):
        options = {"top_k": 50, "top_p": 0.9, "max_new_tokens": 10, "seed": 3} | options
        return answers(generator_of("replace"), prompts, vectors, **options)

    shared = generate(samples=2)
    assert len(shared) == 6
    assert shared[::2] != shared[1::2]
    assert generate(samples=2, seed=30) != shared
    monkeypatch.setattr(generator_module, "MAX_ROWS", 4)
    assert generate(*([x for x in xs for _ in "12"] for xs in (PROMPTS, BY_PROMPT))) == shared


def test_ranks_agree_without_a_seed_and_calls_differ():
    calls = [answers(generator_of(None), PROMPTS, max_new_tokens=10) for _ in range(2)]
    by_rank = [None] * RANKS
    dist.all_gather_object(by_rank, calls)
    assert by_rank == [calls] * RANKS
    assert calls[0] != calls[1]


@pytest.mark.parametrize(
    ("mode", "prompt", "vectors", "cause"),
    [
        ("replace", PROMPTS[0], None, r"1 site\(s\) but 0 vector"),
        ("replace", PROMPTS[2], [VECTORS[:1]], r"0 site\(s\) but 1 vector"),
        ("replace", PROMPTS[0], [VECTORS[:1, :5]], r"must be \[sites, 32\]"),
        ("replace", PROMPTS[0], [VECTORS[:1] * torch.inf], "NaN or infinity"),
        (None, PROMPTS[0], [VECTORS[:1]], "vectors need a marker"),
        (None, [], None, "must hold token ids"),
        (None, [VOCABULARY], None, "must hold token ids"),
    ],
)
def test_a_request_that_cannot_be_injected_is_refused(mode, prompt, vectors, cause):
    with pytest.raises((InputError, InjectionError), match=cause):
        answers(generator_of(mode), [prompt], vectors, max_new_tokens=1)


@several_ranks_only
def test_data_parallel_replicas_share_out_the_prompts():
    options = {"max_new_tokens": 6, "seed": 1, "samples": 2}
    wanted = answers(generator_of("add"), PROMPTS, BY_PROMPT, **options)
    replica = load_generator(source("flan"), Layout(dtype=torch.float32), sidecar("add"))
    encoded = []
    replica.model.encoder.register_forward_hook(lambda _, inputs, out: encoded.append(out.shape[1]))
    assert answers(replica, PROMPTS, BY_PROMPT, **options) == wanted
    assert encoded == [2 - dist.get_rank()]


@pytest.mark.pretrained
@pytest.mark.parametrize("mode", ["replace", "add"])
@pytest.mark.parametrize(
    "name", ["google/flan-t5-small", pytest.param("google-t5/t5-small", marks=one_rank_only)]
)
def test_pretrained_greedy_text_equals_hugging_faces_with_and_without_a_vector(name, mode):
    pretrained, reference = open_model(name), load_t5(name)
    if mode == "add":  # from a converted checkpoint, as well as straight from the Hub's files
        convert(pretrained, folder := shared_folder() / name, LAYOUT, None)
        pretrained = open_model(folder)
    tokenizer, template = (
        pretrained.tokenizer,
        "translate English to German: The {injection_char} is",
    )
    char, marker = choose_marker(tokenizer, template)
    settled = sidecar(mode, marker=marker, injection_char=char, av_template=template)
    settled = replace(settled, injection_scale=300.0 if mode == "replace" else None)
    generator = load_generator(pretrained, LAYOUT, settled)
    texts = [f"{av_prompt(settled)} {end}" for end in ("old.", "behind the big red door.")]
    texts += ["translate English to French: I like tea, but my sister only ever drinks coffee."]
    prompts = [encode_prompt(tokenizer, text, settled) for text in texts]
    sites = [(row, at) for row, p in enumerate(prompts) for at in prompt_sites(p, marker)]
    words = tokenizer.convert_tokens_to_ids(["▁house", "▁dog"])
    vectors = reference.shared.weight.detach()[words]

    def generate(prompts, vectors):
        return answers(generator, prompts, vectors, temperature=0, max_new_tokens=12)

    injected = generate(prompts, list(vectors.split([1, 1, 0])))
    assert injected == greedy(reference, prompts, sites, rescale(vectors, 300.0), mode, limit=12)
    assert all(len(a) != len(b) for a, b in pairwise(prompts))
    # No prompt holds the word: it reaches the answer through the vector alone.
    assert "Haus" in tokenizer.decode(injected[0])
    assert "Haus" not in tokenizer.decode(greedy(reference, prompts[:1], limit=12)[0])
    if mode == "add":  # once is enough
        plain = [tokenizer(text.replace("<INJECT>", "cat")).input_ids for text in texts]
        assert generate(plain, None) == greedy(reference, plain, limit=12)
