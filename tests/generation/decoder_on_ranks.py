"""Run by test_batch_decoder.py. On a GPU, CUDA graphs are on."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.errors import InputError
from nla_megatron.generation.engine_options import BLOCK_SIZE, EngineOptions, token_bytes
from nla_megatron.generation.generator import Generator, load_generator
from nla_megatron.generation.requests import Decoding, Request
from nla_megatron.prompts.templates import INJECT
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import open_model
from tests.on_ranks import shared_folder
from tests.tiny import FAMILIES, tiny_vectors
from tests.verbalizers import PREAMBLE, PROMPT, Reference

prepare_machine()

from nla_megatron.generation import batch_decoder  # noqa: E402

V, GREEDY = tiny_vectors(24), Decoding(temperature=0, max_new_tokens=8, log_probs=True)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(batch_decoder.STEPS_A_TURN, "cpu", 8)


@functools.cache
def reference(name):
    return Reference(shared_folder() / name)


def generator_of(name="llama-replace", dtype=torch.float32, **options):
    source = open_model(shared_folder() / name)
    options = EngineOptions(**{"max_length": 256} | options)
    return load_generator(source, Layout(dtype=dtype), reference(name).sidecar, options)


def request(prompt, vectors=(), new=None):
    ids = reference("llama-replace").ids(prompt)
    return Request(ids, np.array(vectors) if len(vectors) else None, max_new_tokens=new)


def said(generator, cases, decoding=GREEDY):
    """Log-probabilities too, since a wrong vector does not always change a greedy token."""
    answers = generator.generate([request(*case) for case in cases], decoding)
    assert "_scheduler" not in vars(generator), "the engine was built"
    return [answer.ids + answer.log_probs for answer in answers]


def expected(cases, name="llama-replace", shift=0):
    def one(prompt, vectors=(), new=8):
        tokens, log_probs = reference(name).answer(prompt, vectors, new=new, shift=shift)
        return pytest.approx(tokens + log_probs, abs=1e-3)

    return [one(*case) for case in cases]


def tokens_read(generator, monkeypatch):
    counts, read = [], generator._decoder.cached.read
    counting = lambda tokens, *rest: counts.append(len(tokens)) or read(tokens, *rest)  # noqa: E731
    monkeypatch.setattr(generator._decoder.cached, "read", counting)
    return counts


@pytest.mark.parametrize("mode", ["replace", "add"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])
def test_answers_are_hugging_faces_and_a_moved_sites_are_not(family, mode):
    generator = generator_of(name := f"{family}-{mode}")
    cases = [(f"{PREAMBLE}{'so ' * i}<c>{INJECT}</c> is", V[i : i + 1]) for i in range(3)]
    cases += [(f"{PREAMBLE}<c>{INJECT * 3}</c> and <c>{INJECT}</c>", V[6:10]), (PREAMBLE,)]
    assert (found := said(generator, cases)) == expected(cases, name)
    assert found[:3] != expected(cases[:3], name, shift=1)


def test_a_shared_start_and_a_repeated_prompt_are_read_once(monkeypatch):
    counts = tokens_read(generator := generator_of(), monkeypatch)
    cases = [(f"{PROMPT} and some more text after it", V[i // 3 : i // 3 + 1]) for i in range(6)]
    assert said(generator, cases) == expected(cases)
    length, shared = len(request(cases[0][0]).ids), len(PREAMBLE) // BLOCK_SIZE * BLOCK_SIZE
    assert counts == [shared + 2 * (length - shared - 1)]


@pytest.mark.parametrize("name", ["llama-replace", "llama-add"])
def test_prompts_cut_before_at_and_after_a_marker_change_nothing(name):
    generator = generator_of(name, max_tokens=32)
    for marker_at in (30, 31, 32, 33):
        cases = [(f"{'x' * (marker_at - 3)}<c>{INJECT}</c> is", [v]) for v in V[:2]]
        assert said(generator, cases) == expected(cases, name)


@pytest.mark.parametrize("blocks", [9, 1000])
def test_requests_wait_for_a_place_or_for_cache_and_answer_the_same(blocks, monkeypatch):
    cache_gb = blocks * BLOCK_SIZE * token_bytes(generator_of().model) / 2**30
    counts = tokens_read(generator := generator_of(max_requests=9, cache_gb=cache_gb), monkeypatch)
    cases = [(PROMPT, V[i : i + 1], 1 + 5 * i % 23) for i in range(24)]
    assert said(generator, cases) == expected(cases)
    assert len(counts) > 2


def test_the_cache_grows_with_a_call_and_nothing_of_an_earlier_call_is_left():
    generator = generator_of()
    for cases in ([("a",)], [(PROMPT, [v], 30) for v in V[:3]], [("b",), ("another", (), 1)]):
        assert said(generator, cases) == expected(cases)


def test_an_answer_ends_at_its_first_end_or_at_the_models_last_position():
    generator = generator_of(max_length=len(PREAMBLE) + 11)
    [whole] = generator.generate([request(PREAMBLE, new=99)], GREEDY)
    assert (len(whole.ids), whole.finish_reason) == (11, "length")
    generator.tokenizer.generation_config["eos_token_id"].append(end := whole.ids[2])
    generator = Generator(generator.model, generator.tokenizer)
    [cut] = generator.generate([request(PREAMBLE, new=99)], GREEDY)
    assert (cut.ids, cut.finish_reason) == (whole.ids[: whole.ids.index(end) + 1], "stop")
    [empty] = generator.generate([request("a")], replace(GREEDY, max_new_tokens=0))
    assert (empty.ids, empty.log_probs, generator.generate([], GREEDY)) == ([], [], [])


def test_a_seed_gives_the_engines_answer_in_any_batch_and_no_seed_gives_a_new_one():
    generator, requests = generator_of(max_requests=8), [request(PROMPT, [v]) for v in V[:10]]
    hot = Decoding(temperature=4.0, top_k=40, top_p=0.95, max_new_tokens=12, seed=7)
    answers = generator.generate(requests, hot)
    assert generator.generate(requests[3:4], replace(hot, seed=10)) == answers[3:4]
    streamed = {i: said for turn in generator.stream(requests, hot) for i, said in turn.items()}
    assert [streamed[index] for index in range(10)] == answers
    unseeded = replace(hot, seed=None)
    first, twin = generator.generate(requests[:1] * 2, unseeded)
    assert twin != first != generator.generate(requests[:1] * 2, unseeded)[0]


def test_a_vector_on_the_last_token_of_a_prompt_is_not_lost():
    generator, ids = generator_of(), request(PREAMBLE).ids
    plain, first, second = generator.generate(
        [Request(ids), *(Request(ids, v[None], [len(ids) - 1]) for v in V[:2])], GREEDY
    )
    assert len({answer.log_probs[0] for answer in (plain, first, second)}) == 3


def test_an_interrupted_call_leaves_nothing_for_the_next(monkeypatch):
    generator, cases = generator_of(), [(PROMPT, [v]) for v in V[:3]]

    def interrupt(*unused, **more):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batch_decoder, "sample_requests", interrupt)
        said(generator, cases[::-1])
    assert said(generator, cases) == expected(cases)


def test_a_cache_too_small_for_one_answer_and_logits_that_overflow_are_errors():
    with pytest.raises(InputError, match="give the cache more memory"):
        said(generator_of(cache_gb=1e-5), [(PROMPT, V[:1])])
    generator = generator_of()
    generator.model.decoder.final_layernorm.weight.data.fill_(torch.inf)
    with pytest.raises(InputError, match="finite"):
        said(generator, [(PROMPT, V[:1])])


@pytest.mark.parametrize("name", ["llama-replace", "gemma3_text-replace"])
def test_in_bf16_rounding_moves_the_answers_far_less_than_a_moved_site(name):
    cases = [(PROMPT, [v]) for v in V[:8]]
    answers = generator_of(name, torch.bfloat16).generate([request(*c) for c in cases], GREEDY)

    def error(shift):
        pairs = zip(cases, answers, strict=True)
        wanted = [reference(name).log_probs(*c, answer.ids, shift=shift) for c, answer in pairs]
        return np.abs(
            np.concatenate([a.log_probs for a in answers]) - np.concatenate(wanted)
        ).mean()

    assert error(0) < error(1) / 4, (error(0), error(1))
