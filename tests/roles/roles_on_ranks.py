"""Run by test_roles.py: on one rank, and on four, where each role has a layout of its own."""

import asyncio
import functools
import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

from nla_megatron import Extractor, InputError, Reconstructor, Verbalizer
from nla_megatron.prompts.templates import INJECT
from tests.on_ranks import RANKS, one_rank_only, shared_folder
from tests.reference import block_output, blocks_of, load_reference, spliced_logits, steered_answer
from tests.tiny import HEAD, WIDTH, tiny_tokenizer, tiny_vectors
from tests.verbalizers import PROMPT, Reference, chat

FOLDER, LAYER, V = shared_folder(), 2, tiny_vectors(6)
FP32 = {"dtype": torch.float32}
TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True} if RANKS > 1 else {}
PP = {"pipeline_model_parallel_size": 2} if RANKS > 1 else {}
GREEDY = {"temperature": 0, "max_new_tokens": 8}


@functools.cache
def extractor(name="base"):
    return Extractor(FOLDER / name, layer=LAYER, **FP32, **TP, **PP)


@functools.cache
def subject():
    """The verbalizer's weights are chaotic, so any slip in steering changes their answer."""
    return Extractor(FOLDER / "av", layer=LAYER, generates=True, **FP32, **TP, **PP)


@functools.cache
def verbalizer():
    return Verbalizer(FOLDER / "av", **FP32, **TP)


@functools.cache
def reconstructor():
    return Reconstructor(FOLDER / "ar", **FP32, **PP)


def assert_hidden_states(read, name, ids):
    model = load_reference(FOLDER / name)
    wanted = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[LAYER + 1][0]
    assert read.ids == ids
    assert len(read.tokens) == len(ids)
    torch.testing.assert_close(read.vectors, wanted.detach(), rtol=0, atol=1e-4)


def test_a_texts_vectors_are_hugging_faces_hidden_states_and_its_tokens_join_up():
    read = extractor().extract("A é\n!")
    assert read.tokens == ["A", " ", "", "é", "\n", "!"]
    assert_hidden_states(read, "base", tiny_tokenizer().encode("A é\n!"))


@pytest.mark.parametrize("text", ["Hi", "<s>Hi"])
def test_a_bos_is_read_once_and_has_its_vector(text):
    read = extractor("bos").extract(text)
    assert read.tokens == ["<s>", "H", "i"]
    assert_hidden_states(read, "bos", [0, *tiny_tokenizer().encode("Hi")])


@pytest.mark.parametrize("add_generation_prompt", [False, True])
def test_a_chat_is_read_through_the_models_template_with_no_second_bos(add_generation_prompt):
    turns, option = chat("Hi", "Hello", "Why?"), {"add_generation_prompt": add_generation_prompt}
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / "bos")
    read = extractor("bos").extract(turns, **option)
    assert "".join(read.tokens) == tokenizer.apply_chat_template(turns, tokenize=False, **option)
    assert_hidden_states(read, "bos", tokenizer.apply_chat_template(turns, **option)["input_ids"])


def test_many_sequences_give_the_vectors_that_each_gives_alone():
    reads = [extractor().extract(text) for text in ("one", "the second", "a third")]
    ids = [reads[0].ids, np.array(reads[1].ids), torch.tensor(reads[2].ids)]
    found = extractor().vectors_at(ids, [[2, 0], [], torch.tensor([6])])
    wanted = torch.cat([reads[0].vectors[[2, 0]], reads[2].vectors[[6]]])
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)
    assert extractor().vectors_at([], []).shape == (0, WIDTH)


def test_any_prompt_or_chat_is_answered_as_in_hugging_face():
    reference, ask = Reference(FOLDER / "av"), functools.partial(verbalizer().ask, **GREEDY)
    turns = chat(PROMPT, "a cat", f"And <c>{INJECT * 2}</c>?")
    assert ask(turns, torch.tensor(V[:3])) == reference.text(turns, V[:3]).strip()
    assert ask(PROMPT, V[0]) == reference.text(chat(PROMPT), V[:1]).strip()
    assert ask("Hello?") == reference.text(chat("Hello?")).strip()
    assert ask(PROMPT, V[0].tolist()) != ask(PROMPT, V[1].tolist())


def test_explanations_are_reconstructed_and_scored_as_in_hugging_face():
    model, texts = load_reference(FOLDER / "ar"), [f"{'so ' * (n % 5)}{n}" for n in range(260)]
    prompts = [tiny_tokenizer().encode(f"<t>{text}</t> means") for text in texts]
    wanted = torch.stack([HEAD @ block_output(model, ids, LAYER)[-1] for ids in prompts])
    torch.testing.assert_close(reconstructor().reconstruct(texts), wanted, rtol=0, atol=1e-4)

    vectors = wanted[:6] + 5 * torch.tensor(V)
    unit, target = (torch.nn.functional.normalize(v) for v in (wanted[:6], vectors))
    tagged = [f"<explanation>\n{text}\n</explanation>" for text in texts[:6]]
    for given in (vectors, vectors.numpy(), vectors.tolist(), list(vectors)):
        scores = reconstructor().score(tagged, given)
        torch.testing.assert_close(scores.cosine, (unit * target).sum(1))
        torch.testing.assert_close(scores.mse, 2 - 2 * scores.cosine)
        fve = 1 - (unit - target).square().mean() / target.var(0, correction=0).mean()
        assert scores.fve == pytest.approx(fve.item(), abs=1e-4)
    alone = reconstructor().score(texts[0], vectors[0])
    assert math.isnan(alone.fve)
    torch.testing.assert_close(alone.cosine, scores.cosine[:1])
    assert reconstructor().reconstruct([]).shape == (0, WIDTH)


def last_drafts(turns):
    drafts = {draft.index: draft for turn in turns for draft in turn}
    return [(drafts[index].text, drafts[index].status) for index in sorted(drafts)]


def test_a_stream_grows_into_the_explanations_and_the_answer():
    options = {"max_new_tokens": 20, "seed": 3}
    turns = list(verbalizer().stream(V, **options))
    wanted = verbalizer().explain_with_status(V, **options)
    assert last_drafts(turns) == [(explanation.text, explanation.status) for explanation in wanted]
    unfinished = [draft for turn in turns for draft in turn if draft.status == "writing"]
    assert any(0 < len(draft.text) < len(wanted[draft.index].text) for draft in unfinished)
    assert all(wanted[draft.index].text.startswith(draft.text) for draft in unfinished)

    prompt = f"Compare <c>{INJECT * 2}</c>"
    [(answer, _)] = last_drafts(verbalizer().stream(V[:2], prompt=prompt, **GREEDY))
    assert answer == verbalizer().ask(prompt, V[:2], **GREEDY)


def test_every_rank_streams_the_same_words_without_a_seed():
    everyones = [None] * RANKS
    dist.all_gather_object(everyones, last_drafts(verbalizer().stream(V, max_new_tokens=3)))
    assert everyones == everyones[:1] * RANKS


@one_rank_only
def test_a_full_stream_keeps_no_other_call_waiting_and_none_changes_another():
    many = tiny_vectors(verbalizer()._loaded.engine.context.max_requests + 2, seed=1)
    longer = GREEDY | {"max_new_tokens": 40}
    wanted_many, wanted = verbalizer().explain(many, **longer), verbalizer().explain(V, **GREEDY)
    full = verbalizer().stream(many, **longer)
    turns = [next(full)]
    assert [text for text, _ in last_drafts(verbalizer().stream(V[:2], **GREEDY))] == wanted[:2]
    turns.append(next(full))
    assert sum(draft.status == "writing" for draft in turns[-1]) > len(many) / 2
    assert verbalizer().explain(V, **GREEDY) == wanted
    extractor().extract("in between")
    assert [text for text, _ in last_drafts(itertools.chain(turns, full))] == wanted_many


@one_rank_only
def test_a_dropped_stream_leaves_the_batch():
    kept, dropped = (verbalizer().stream(v, temperature=0) for v in (V[:1], V[1:]))
    next(kept), next(dropped)
    engine = verbalizer()._loaded.engine
    assert len(engine.requests) == len(V)
    del dropped
    next(kept), next(kept)
    assert len(engine.requests) == 1


STEERED = "A text that is longer than two blocks of the cache"


@pytest.mark.parametrize("positions", [[3], [len(STEERED) - 1, 20]])
def test_steering_equals_hugging_face_with_a_hook(positions):
    ids, model = tiny_tokenizer().encode(STEERED), load_reference(FOLDER / "av")
    steering = {at: 300 * torch.tensor(vector) for at, vector in zip(positions, V, strict=False)}

    def reference(shifts):
        return steered_answer(model, tiny_tokenizer(), ids, LAYER, shifts, 8)

    plain = subject().stream(ids, temperature=0)
    next(plain)  # its prompt is now in the prefix cache
    steered = subject().generate(STEERED, steering=steering, **GREEDY)
    assert steered == reference(steering)
    assert steered not in (reference({}), reference({at - 1: v for at, v in steering.items()}))


def test_steering_everywhere_reaches_the_tokens_that_the_model_writes():
    ids, model = tiny_tokenizer().encode(STEERED), load_reference(FOLDER / "av")
    shift, extra = 20 * torch.tensor(V[0]), {3: 300 * torch.tensor(V[1])}

    def reference(shifts):
        return steered_answer(model, tiny_tokenizer(), ids, LAYER, shifts, 8)

    plain = subject().stream(ids, **GREEDY)
    next(plain)  # it shares the batch, and its prompt is in the prefix cache
    steered = subject().generate(ids, steering={"all": shift} | extra, **GREEDY)
    assert [*plain][-1] == reference({})
    in_prompt = {at: shift + extra.get(at, 0) for at in range(len(ids))}
    with blocks_of(model)[LAYER].register_forward_hook(
        lambda block, inputs, hidden: hidden + shift if hidden.shape[1] == 1 else None
    ):
        assert steered == reference(in_prompt)
    assert steered != reference(in_prompt)


def test_entropies_equal_those_of_hugging_faces_logits(monkeypatch):
    monkeypatch.setattr("nla_megatron.roles.entropy.POSITIONS_AT_ONCE", 3)
    model = load_reference(FOLDER / "av")
    ids, positions = [[5, 6, 7], [9], list(range(20, 31))], [[2, 0], [], [1, 4, 5, 9, 10]]
    wanted = [
        torch.distributions.Categorical(logits=spliced_logits(model, row, LAYER, {})).entropy()[at]
        for row, at in zip(ids, positions, strict=True)
    ]
    found = subject().entropies_at(ids, positions)
    torch.testing.assert_close(found, torch.cat(wanted), rtol=0, atol=1e-3)


def test_each_vector_may_have_a_seed_of_its_own():
    counted = verbalizer().explain(V[:3], seed=7, max_new_tokens=8)
    assert verbalizer().explain(V[[2, 0]], seed=[9, 7], max_new_tokens=8) == counted[::-2]
    assert verbalizer().explain(V[[2, 0]], seed=[7, 9], max_new_tokens=8) != counted[::-2]


def test_unsteered_or_steered_by_zero_the_whole_model_reads_and_answers_as_hugging_face():
    assert_hidden_states(subject().extract("Hi"), "av", tiny_tokenizer().encode("Hi"))
    wanted = Reference(FOLDER / "av").text(chat("Hi"))
    assert subject().generate(chat("Hi"), **GREEDY) == wanted
    assert subject().generate(chat("Hi"), steering={4: 0 * V[0]}, **GREEDY) == wanted


@pytest.mark.parametrize("positions", [[], [0], [1, 4, 6]])
def test_logits_with_replaced_vectors_equal_hugging_face_with_a_hook(positions):
    model, ids = load_reference(FOLDER / "av"), tiny_tokenizer().encode("Replace")
    vectors = dict(zip(positions, torch.tensor(V), strict=False))
    found = subject().logits("Replace", replace=vectors)
    wanted = spliced_logits(model, ids, LAYER, vectors)
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)
    if positions:
        moved = spliced_logits(model, ids, LAYER, {(at + 1) % 7: v for at, v in vectors.items()})
        assert (found - moved).abs().max() > 0.1


def test_the_three_take_turns_in_any_order():
    vectors = extractor().extract("in turn").vectors
    texts = verbalizer().explain(vectors, **GREEDY)
    cosines = reconstructor().score(texts, vectors).cosine
    assert verbalizer().explain(vectors, **GREEDY) == texts
    assert torch.equal(extractor().extract("in turn").vectors, vectors)
    assert torch.equal(reconstructor().score(texts, vectors).cosine, cosines)


@one_rank_only
def test_a_verbalizer_answers_inside_a_running_event_loop():
    async def explain():
        return verbalizer().explain(V, **GREEDY)

    assert asyncio.run(explain()) == verbalizer().explain(V, **GREEDY)


@one_rank_only
def test_an_interrupted_call_leaves_nothing_for_the_next(monkeypatch):
    wanted, engine = verbalizer().explain(V, **GREEDY), verbalizer()._loaded.engine
    monkeypatch.setattr(verbalizer()._loaded, "_decoder", None)
    steps, forward = [], engine.controller._dynamic_step_forward_logits

    def interrupted(*args):
        steps.append(forward(*args))
        if len(steps) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.controller, "_dynamic_step_forward_logits", interrupted)
        verbalizer().explain(V[::-1], **GREEDY)
    assert verbalizer().explain(V, **GREEDY) == wanted


def test_a_new_role_leaves_the_programs_random_numbers_alone():
    def draws(between):
        torch.manual_seed(0), random.seed(0)
        between()
        return torch.rand(1).item(), random.random()

    layout = {"pipeline_model_parallel_size": RANKS}
    assert draws(lambda: Extractor(FOLDER / "base", layer=3, **layout)) == draws(lambda: None)


def test_a_closed_role_says_so_and_the_others_go_on():
    with Verbalizer(FOLDER / "av", **FP32, **TP) as closed:
        wanted = closed.explain(V, **GREEDY)
    closed.close()
    with pytest.raises(InputError, match="this Verbalizer is closed"):
        closed.explain(V)
    assert verbalizer().explain(V, **GREEDY) == wanted


MISTAKES = {
    "the text is empty": lambda: extractor().extract(" "),
    "is not valid UTF-8": lambda: extractor().extract("\ud800"),
    "has 513 tokens": lambda: extractor().extract("a" * 513),
    "a list of messages": lambda: extractor().extract(["two", "texts"]),
    "has no chat template": lambda: extractor("no template").extract(chat("Hi")),
    "token ids must be .* 0 to 258": lambda: extractor().vectors_at([[259]], [[0]]),
    "positions must be .* 0 to 1": lambda: extractor().vectors_at([[5, 5]], [[-1]]),
    "1 sequences, but positions for 0": lambda: extractor().vectors_at([[5]], []),
    "layer 4 is not one of": lambda: Extractor(FOLDER / "base", layer=4),
    "Make it with generates=True": lambda: extractor().generate("Hi"),
    "give one block": lambda: Extractor(FOLDER / "base", layer=[1, 2], generates=True),
    "positions to steer must be .* 0 to 1": lambda: subject().stream("Hi", steering={2: V[0]}),
    "must give each vector's position": lambda: subject().stream("Hi", steering=V[0]),
    "vector 0 has width 30": lambda: subject().stream("Hi", steering={0: V[0, 2:]}),
    r"6 vector\(s\) and 1 seed": lambda: verbalizer().explain(V, seed=[1]),
    "the prompt has no tokens": lambda: subject().generate([]),
    "temperature must be": lambda: verbalizer().stream(V, temperature=-1),
    "dtype must be": lambda: Extractor(FOLDER / "base", layer=1, dtype="float32"),
    r"1 marker\(s\), but 2 vector": lambda: verbalizer().ask(PROMPT, V[:2]),
    r"1 marker\(s\), but 0 vector": lambda: verbalizer().ask(PROMPT),
    r"0 marker\(s\), but 1 vector": lambda: verbalizer().ask("What?", V[0]),
    "of which 0 became sites": lambda: verbalizer().ask(f"A stray {INJECT}", V[0]),
    "is a reconstructor": lambda: Verbalizer(FOLDER / "ar"),
    "is not a reconstructor": lambda: Reconstructor(FOLDER / "av"),
    "explanation 1: it must be text": lambda: reconstructor().reconstruct(["a", None]),
    "explanation 0: .* reads at most 512": lambda: reconstructor().reconstruct("a" * 600),
    r"2 explanation\(s\) and 6 vector": lambda: reconstructor().score(["a", "b"], V),
    "vector 0 has width 31": lambda: reconstructor().score("a", V[0, 1:]),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named(cause):
    with pytest.raises(InputError, match=cause):
        MISTAKES[cause]()
