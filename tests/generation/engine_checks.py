"""Promises about the engine, all checked in one launch. On a GPU, CUDA graphs are on.

Usage: engine_checks.py FOLDER NAME... [Layout's flags], where a name is `check[model-mode]`.
"""

import functools
import gc
import os
import warnings
import weakref
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nla_megatron
from nla_megatron.compat.devices import device
from nla_megatron.data.precedence import Overrides
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.flags import add_layout_arguments, layout_from
from nla_megatron.generation import admission
from nla_megatron.generation.engine_options import BLOCK_SIZE, EngineOptions
from nla_megatron.generation.engine_tokenizer import EngineTokenizer
from nla_megatron.generation.generator import load_engine
from nla_megatron.generation.requests import as_offload_params
from nla_megatron.generation.rules import Rules
from nla_megatron.kernels import paged_attention
from nla_megatron.prompts.markers import encode_prompt, settle_marker
from nla_megatron.prompts.templates import INJECT, av_prompt
from nla_megatron.runtime.ranks import use_layout
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model
from tests.generation.encoder_decoder import t5
from tests.generation.processing import processed_answer
from tests.tiny import WIDTH, tiny_sidecar, tiny_tokenizer, tiny_vectors
from tests.verbalizers import PREAMBLE, PROMPT, Reference, chat, run_checks

V = tiny_vectors(24)
SHIFTS = {"logit_bias": {70: 9, 200: 9}, "frequency_penalty": 2, "presence_penalty": 1}
RULES = Rules(
    **SHIFTS | {"logit_bias": [*SHIFTS["logit_bias"].items()]},
    continues=True,
    stops=[],
    keep_stop=False,
)
BLOCK_BYTES = BLOCK_SIZE * 2 * 4 * 2 * 8 * 4  # K and V, layers, heads, channels, fp32


def said(result):
    """Log-probabilities too, since a wrong vector does not always change a greedy token."""
    return result.generated_tokens + result.generated_log_probs


class Rig:
    """One engine, and Hugging Face's model beside it."""

    def __init__(self, folder, args, config=(), **options):
        from megatron.core.inference.sampling_params import SamplingParams

        source = open_model(folder)
        sidecar = settle_marker(Overrides(), source.sidecar, source.tokenizer, width=WIDTH)
        few_graphs = {"num_cuda_graphs": 2} if torch.cuda.is_available() else {}
        options = {"max_length": 256, "max_requests": 16, "max_tokens": 256} | options
        options = EngineOptions(**options, config=few_graphs | dict(config))
        self.engine = load_engine(source, layout_from(args), sidecar, options)
        self.reference, self.Params = Reference(folder), SamplingParams
        self.decoded_as_graphs = set()
        self.prefills = []  # for each step that held prompts: its tokens, and if it was a graph

    def add(self, prompt, vectors=(), rules=None, **params):
        log_probs = {"return_log_probs": True, "skip_prompt_log_probs": True}
        params = self.Params(**{"top_k": 1, "num_tokens_to_generate": 8} | log_probs | params)
        if rules:
            rules.attach_to(params)
        carried = as_offload_params(np.stack(vectors)) if len(vectors) else None
        ids, number = self.reference.ids(prompt), next(self.engine.request_counter)
        return self.engine.add_request(number, ids, params, offload_params=carried)

    def step(self):
        with self.engine.running():
            self.engine.step_modern()
        if (context := self.engine.context).num_prefill_requests:
            self.prefills.append((context.active_token_count, context.using_cuda_graph_this_step()))
        elif context.active_token_count:
            self.decoded_as_graphs.add(context.using_cuda_graph_this_step())

    def finish(self, *futures):
        while not all(future.done() for future in futures):
            self.step()
        return [future.result() for future in futures]

    def run(self, *args, **params):
        return self.finish(self.add(*args, **params))[0]

    def expected(self, *args, **options):
        """Equals `said(result)` if the engine gave Hugging Face's answer."""
        tokens, log_probs = self.reference.answer(*args, **options)
        return pytest.approx(tokens + log_probs, abs=1e-3)

    def expected_tokens(self, *args):
        return self.reference.answer(*args)[0]

    def assert_prompts_ran_as_graphs(self):
        has_graphs = torch.cuda.is_available() and not self.engine.context.is_hybrid_model
        assert {graphed for _, graphed in self.prefills} == {has_graphs}
        assert any(self.decoded_as_graphs) == torch.cuda.is_available()


def greedy_answers_equal_hugging_faces(folder, args):
    rig = Rig(folder, args)
    requests = [(f"{'so ' * (i % 4)}<c>{INJECT}</c> is", V[i : i + 1]) for i in range(6)]
    requests += [(f"<c>{INJECT * 3}</c> and <c>{INJECT}</c>", V[6:10]), ("plain text", [])]
    futures = []
    for request in requests:  # each joins while the others are decoding
        futures.append(rig.add(*request))
        rig.step()
    answers = [said(result) for result in rig.finish(*futures)]
    assert answers == [rig.expected(*request) for request in requests]
    assert answers[:6] != [rig.expected(*request, shift=1) for request in requests[:6]]
    rig.assert_prompts_ran_as_graphs()


def check_bf16(folder, args, *, by_flash_attn, version=None, block=BLOCK_SIZE):
    """Rounding moves the log-probabilities far less than misplacing the vectors would."""
    load = functools.partial(load_model, flash_attention_version=version)
    kernel = "attend_in_triton" if torch.cuda.is_available() else "attend_in_torch"
    requests = [(f"{'so ' * 15 * i}<c>{INJECT}</c> is", V[i : i + 1]) for i in range(8)]
    with (
        mock.patch.dict(os.environ),  # Megatron notes the version there, for the whole process
        mock.patch("nla_megatron.generation.generator.load_model", load),
        mock.patch.object(paged_attention, kernel, wraps=getattr(paged_attention, kernel)) as ours,
    ):
        in_bf16 = Namespace(**vars(args) | {"dtype": torch.bfloat16})
        rig = Rig(folder, in_bf16, {"block_size_tokens": block}, max_length=512, cache_gb=0.01)
        results = rig.finish(*[rig.add(*request) for request in requests])

    def error(shift):
        wanted = [
            rig.reference.log_probs(*request, result.generated_tokens, shift=shift)
            for request, result in zip(requests, results, strict=True)
        ]
        found = [result.generated_log_probs for result in results]
        return np.abs(np.concatenate(found) - np.concatenate(wanted)).mean()

    assert error(0) < error(1) / 4, (error(0), error(1))
    assert ours.called != by_flash_attn
    rig.assert_prompts_ran_as_graphs()


def our_kernel_serves_bf16_in_blocks_too_small_for_flash_attn_2(folder, args):
    check_bf16(folder, args, by_flash_attn=False, version=2)


def flash_attn_2_serves_blocks_of_256(folder, args):
    check_bf16(folder, args, by_flash_attn=True, version=2, block=256)


def flash_attn_3_serves_small_blocks(folder, args):
    check_bf16(folder, args, by_flash_attn=True, version=3)


def a_burst_too_large_for_any_graph_is_exact(folder, args):
    rig = Rig(folder, args, {"cuda_graph_max_tokens": 32})
    requests = [(f"{i} {PROMPT}", V[i : i + 1]) for i in range(24)]
    results = rig.finish(*[rig.add(*request) for request in requests])
    assert [said(r) for r in results] == [rig.expected(*r) for r in requests]
    assert rig.prefills[0] == (256, False)


def a_full_batch_takes_waiting_requests_in_groups_and_answers_the_same(folder, args):
    rig = Rig(folder, args, max_tokens=2048)
    requests = [(PROMPT, V[i : i + 1], 3 + i % 16) for i in range(24)]
    with mock.patch.object(admission, "SMALL_BATCH", 4):
        results = rig.finish(*[rig.add(p, v, num_tokens_to_generate=n) for p, v, n in requests])
    assert [said(r) for r in results] == [rig.expected(p, v, new=n) for p, v, n in requests]
    # One fills the cache and 15 follow. A place then comes free at each step, for the other 8.
    assert 2 < len(rig.prefills) <= 5


def prefill_chunked_before_at_and_after_the_marker_changes_nothing(folder, args):
    rig = Rig(folder, args, max_tokens=32)
    for i, marker_at in enumerate([30, 31, 32, 33]):
        prompt = f"{str(i) * (marker_at - 3)}<c>{INJECT}</c> is"
        assert rig.reference.ids(prompt).index(rig.reference.sidecar.marker.token_id) == marker_at
        rig.prefills.clear()
        assert said(rig.run(prompt, V[:1])) == rig.expected(prompt, V[:1])
        assert [tokens for tokens, _ in rig.prefills] == [32, marker_at - 24]
        rig.assert_prompts_ran_as_graphs()


def the_prefix_cache_shares_the_text_before_a_vector_and_no_more(folder, args):
    rig, tail = Rig(folder, args), " and then some more, to fill two blocks."
    prompt, plain = PROMPT + tail, PROMPT.replace(INJECT, "x") + tail
    length, shared = len(rig.reference.ids(prompt)), len(PREAMBLE) // BLOCK_SIZE * BLOCK_SIZE
    for text, vectors, cached in [
        (prompt, V[:1], 0),
        (prompt, V[1:2], shared),
        (plain, [], shared),
        (prompt, V[:1], (length - 1) // BLOCK_SIZE * BLOCK_SIZE),
    ]:
        result = rig.run(text, vectors)
        assert said(result) == rig.expected(text, vectors)
        assert result.num_cached_tokens == cached
    assert said(result) != rig.expected(prompt, V[1:2])
    rig.assert_prompts_ran_as_graphs()


def a_later_vector_does_not_spoil_the_blocks_of_an_earlier_one(folder, args):
    rig, prompt = Rig(folder, args), f"<c>{INJECT}</c> {PROMPT} and some more text after it"
    for vectors, cached in [(V[[0, 1]], 0), (V[[0, 2]], 48), (V[[3, 2]], 0)]:
        result = rig.run(prompt, vectors)
        assert said(result) == rig.expected(prompt, vectors)
        assert result.num_cached_tokens == cached


def a_request_evicted_after_three_tokens_gives_the_same_answer(folder, args):
    # Two blocks for each prompt, and Megatron's spare: none is left to grow into.
    ranks = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
    flags = open_model(folder).architecture.flags
    size = BLOCK_BYTES * flags["num_layers"] / 4 * flags["kv_channels"] / 8
    rig = Rig(folder, args, cache_gb=5 * size / ranks / 2**30)
    prompt = f"<c>{INJECT}</c>".ljust(30 - 1 + len(INJECT), ".")
    futures = [rig.add(prompt, [v]) for v in V[:2]]
    records = [entry.record.requests for entry in rig.engine.requests.values()]
    results = rig.finish(*futures)
    assert [said(r) for r in results] == [rig.expected(prompt, [v]) for v in V[:2]]
    assert rig.engine.evicted_request_count == 1
    assert [len(part.generated_tokens) for part in max(records, key=len)] == [3, 5]
    # An evicted request is hashed anew. That must not leave its blocks to another vector.
    assert said(rig.run(prompt, V[2:3])) == rig.expected(prompt, V[2:3])


def a_recurrent_state_from_the_prefix_cache_gives_the_answer_of_a_cold_start(folder, args):
    rig, prompt = Rig(folder, args), f"{PROMPT} and then some more, to fill two blocks."
    length, shared = len(rig.reference.ids(prompt)), len(PREAMBLE) // BLOCK_SIZE * BLOCK_SIZE
    rig.add("plain text", num_tokens_to_generate=200, termination_id=-1)  # decodes meanwhile
    first = rig.add(prompt, V[:1], num_tokens_to_generate=200, termination_id=-1)
    rig.step()
    # The second prompt shows where the prompts part, and leaves its state there for the third.
    for vector, computed in [(1, length), (2, length - shared), (0, (length - 1) % BLOCK_SIZE + 1)]:
        result = rig.run(prompt, V[vector : vector + 1])
        assert said(result) == rig.expected(prompt, V[vector : vector + 1])
        assert rig.prefills[-1][0] == computed + 2
    assert not first.done()


def more_prompts_than_a_step_keeps_states_for_are_answered_the_same(folder, args):
    rig = Rig(folder, args, max_tokens=512)
    requests = [(f"{i} {PROMPT}", V[i : i + 1]) for i in range(7)]
    for _ in range(2):  # the second time, the first few start from the cache
        results = rig.finish(*[rig.add(*request) for request in requests])
        assert [said(result) for result in results] == [rig.expected(*r) for r in requests]
    assert rig.prefills[0][0] == sum(len(rig.reference.ids(prompt)) for prompt, _ in requests)
    assert rig.engine.context.mamba_metadata.intermediate_ssm_out.shape[1] < len(requests)


def an_evicted_request_computes_its_recurrent_state_again(folder, args):
    block_bytes = BLOCK_SIZE * 2 * 2 * 16 * 4 / args.tensor_model_parallel_size
    rig = Rig(folder, args, cache_gb=5.5 * block_bytes / 2**30)
    prompt = f"<c>{INJECT}</c>".ljust(30 - 1 + len(INJECT), ".")
    results = rig.finish(*[rig.add(prompt, [v]) for v in V[:2]])
    assert [said(r) for r in results] == [rig.expected(prompt, [v]) for v in V[:2]]
    assert rig.engine.evicted_request_count == 1


def penalties_count_the_tokens_from_before_an_eviction(folder, args):
    ranks = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
    rig = Rig(folder, args, cache_gb=5 * BLOCK_BYTES / ranks / 2**30)
    prompt = f"<c>{INJECT}</c>".ljust(30 - 1 + len(INJECT), ".")
    long = {"rules": RULES, "num_tokens_to_generate": 24, "termination_id": -1}
    results = rig.finish(*[rig.add(prompt, [v], **long) for v in V[:2]])
    assert rig.engine.evicted_request_count
    for result, vector in zip(results, V, strict=False):
        tokens, log_probs = processed_answer(rig.reference, prompt, [vector], 24, **SHIFTS)
        assert said(result) == pytest.approx(tokens + log_probs, abs=1e-3)


def the_engine_itself_ends_an_answer_at_a_stop_string(folder, args):
    rig = Rig(folder, args)
    [letter] = rig.reference.ids("a")
    rules = replace(RULES, logit_bias=[(letter, 100)], stops=["aaa"])
    result = rig.run("x", rules=rules)
    assert (result.generated_tokens, result.finish_reason) == ([letter] * 3, "stop")


def suspending_and_resuming_changes_nothing(folder, args):
    from megatron.core.inference.config import KVCacheManagementMode

    rig = Rig(folder, args, {"kv_cache_management_mode": KVCacheManagementMode.RECOMPUTE})
    prompt = f"{PROMPT} and some more text after it"
    futures = [rig.add(prompt, [v]) for v in V[:3]]
    for _ in range(5):
        rig.step()
    futures += [rig.add(prompt, [v]) for v in V[3:5]]
    assert 0 < len(rig.engine.get_request(0).generated_tokens) < 8
    with rig.engine.running():
        rig.engine.suspend()
        rig.engine.resume()
    answers = [said(result) for result in rig.finish(*futures)]
    assert answers == [rig.expected(prompt, [v]) for v in V[:5]]


def a_request_whose_vectors_do_not_match_fails_alone(folder, args):
    rig = Rig(folder, args)
    with warnings.catch_warnings(action="ignore"):
        futures = [rig.add(PROMPT), rig.add("plain", V[:1]), rig.add(PROMPT, V[:2])]
    *bad, good = rig.finish(*futures, rig.add(PROMPT, V[:1]))
    assert all(r.failed() and "vector(s) came with it" in str(r.events[-2].payload) for r in bad)
    assert said(good) == rig.expected(PROMPT, V[:1])


def a_seeded_answer_does_not_depend_on_its_batch(folder, args):
    rig, hot = Rig(folder, args), {"top_k": 40, "top_p": 0.95, "temperature": 4.0}
    alone = rig.run(PROMPT, V[:1], seed=7, **hot).generated_tokens
    futures = [rig.add("x" * n, top_k=0, num_tokens_to_generate=n) for n in range(1, 6)]
    futures += [rig.add(PROMPT, V[:1], seed=seed, **hot) for seed in (8, 7)]
    *_, other, same = rig.finish(*futures)
    assert same.generated_tokens == alone != other.generated_tokens


def draws_follow_the_processed_log_probs(folder, args):
    """With all logits kept, the engine also hands the sampler gather indices and a request map."""
    config = {"logprobs_mode": "processed_logprobs", "materialize_only_last_token_logits": False}
    rig = Rig(folder, args, config)
    ids = torch.tensor([rig.reference.ids("text")])
    with torch.no_grad():
        top = (rig.reference.model(ids).logits[0, -1] / 3).topk(5)
    share = top.values.softmax(0)
    kept = share.cumsum(0) - share <= 0.7
    wanted = dict(
        zip(top.indices[kept].tolist(), top.values[kept].softmax(0).tolist(), strict=True)
    )
    assert 1 < len(wanted) < 5
    params = {"temperature": 3.0, "top_k": 5, "top_p": 0.7, "num_tokens_to_generate": 1}
    futures = [rig.add("text", **params) for _ in range(400)]
    greedy = rig.add("another", skip_prompt_log_probs=False)
    *results, greedy = rig.finish(*futures, greedy)
    drawn = [result.generated_tokens[0] for result in results]
    assert {t: drawn.count(t) / 400 for t in drawn} == pytest.approx(wanted, abs=0.1)
    reported = [np.exp(result.generated_log_probs[0]) for result in results]
    assert reported == pytest.approx([wanted[token] for token in drawn], abs=1e-3)
    assert greedy.generated_tokens == rig.expected_tokens("another")
    assert set(greedy.generated_log_probs) == {0}


def the_sampler_serves_several_rows_of_one_request(folder, args):
    """As speculative decoding asks of it."""
    from megatron.core.inference.sampling import TorchSampling

    rig = Rig(folder, args)
    controller = rig.engine.controller
    controller._sampling = TorchSampling(controller.sampling_rng, controller.vocab_size)
    nla_megatron.use_triton_sampler(rig.engine)
    rig.add("greedy"), rig.add("two", top_k=2, top_p=0.99), rig.add("all", top_k=0)
    rig.step()
    logits = torch.zeros(3000, controller.vocab_size, device=device())
    logits[:, [7, 9]] = torch.tensor([0.2, 0.1], device=device())
    owners = torch.arange(3000, device=device()) % 3
    drawn = controller._sampling.sample_kernel(
        logits, 3000, rig.engine.context, no_top_k=False, token_to_request_index=owners
    )
    greedy, two, free = (set(drawn[owner::3].tolist()) for owner in range(3))
    assert (greedy, two) == ({7}, {7, 9})
    assert len(free) > 200 and max(free) < 259 < controller.vocab_size


def with_replicas_for_stages(args):
    return Namespace(**vars(args) | {"pipeline_model_parallel_size": 1})


def sharded_logits_give_the_same_answers(folder, args):
    rig = Rig(folder, with_replicas_for_stages(args), shard_logits=True)
    results = rig.finish(*[rig.add(PROMPT, [v], return_log_probs=False) for v in V[:4]])
    assert [r.generated_tokens for r in results] == [
        rig.expected_tokens(PROMPT, [v]) for v in V[:4]
    ]
    shifted = rig.run(PROMPT, V[:1], rules=RULES, return_log_probs=False).generated_tokens
    assert shifted == processed_answer(rig.reference, PROMPT, V[:1], 8, **SHIFTS)[0]
    assert {70, 200} <= set(shifted)  # one in each shard
    assert rig.engine.controller._all_logits_cuda.shape[-1] == 272 // 2
    hot = {"top_k": 0, "top_p": 0.9, "temperature": 50.0, "termination_id": -1}
    results = rig.finish(*[rig.add("x", **hot, return_log_probs=False) for _ in range(16)])
    drawn = [token for result in results for token in result.generated_tokens]
    assert min(drawn) < 136 <= max(drawn) < 259
    by_rank = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(by_rank, drawn)
    assert by_rank[int(os.environ["RANK"]) ^ 1] == drawn


def the_static_engine_takes_the_sampler(folder, args):
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.inference.engines import StaticInferenceEngine
    from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import (
        GPTInferenceWrapper,
    )
    from megatron.core.inference.text_generation_controllers import text_generation_controller

    rig, source = Rig(folder, args, cuda_graphs=False), open_model(folder)
    wrapper = GPTInferenceWrapper(
        load_model(source, layout_from(args)), StaticInferenceContext(4, 64)
    )
    controller = text_generation_controller.TextGenerationController(
        wrapper, EngineTokenizer(source)
    )
    with warnings.catch_warnings(action="ignore"):
        engine = StaticInferenceEngine(controller, legacy=True)
    nla_megatron.use_triton_sampler(engine)
    # Megatron's own sampler refuses top-k with top-p.
    narrow = {"top_k": 5, "top_p": 1e-6, "return_log_probs": True, "top_n_logprobs": 2}
    params = rig.Params(**narrow, skip_prompt_log_probs=True, num_tokens_to_generate=8)
    [result] = engine.generate(prompts=["some text"], sampling_params=params)
    assert result.generated_tokens.tolist() == rig.expected_tokens("some text")
    assert len(result.generated_top_n_logprobs) == 8


def the_verbalizer_explains_arrays_tensors_and_lists(folder, args):
    verbalizer = nla_megatron.Verbalizer(
        folder, **vars(layout_from(with_replicas_for_stages(args)))
    )
    reference = Reference(folder)
    explain = functools.partial(verbalizer.explain, temperature=0, max_new_tokens=8)
    prompt = chat(av_prompt(reference.sidecar))
    wanted = [reference.text(prompt, [v]).strip() for v in V[:5]]
    assert len(set(wanted)) > 1
    assert explain(V[:5]) == explain(torch.tensor(V[:5])) == explain(V[:5].tolist()) == wanted
    assert (explain(V[0]), explain([])) == (wanted[:1], [])
    hot = functools.partial(explain, temperature=4.0)
    assert hot(V[:3], seed=1)[1:] == hot(V[1:3], seed=2) != hot(V[1:3], seed=3)
    for vectors, cause in [(V[:, 1:], "width 31"), (V * np.inf, "not finite"), ("x", "numbers")]:
        with pytest.raises(nla_megatron.InputError, match=cause):
            explain(vectors)
    with pytest.raises(nla_megatron.InputError, match="temperature"):
        explain(V, temperature=-1)


def the_verbalizer_takes_an_encoder_decoder(folder, args):
    t5.save_tiny_t5(folder, flan=True)
    save_sidecar(sidecar := tiny_sidecar(kind="model", role="av"), folder)
    tokenizer, scaled = tiny_tokenizer(), 5 * F.normalize(torch.tensor(V[:6]))
    ids = encode_prompt(tokenizer, av_prompt(sidecar), sidecar)
    sites = [(row, ids.index(sidecar.marker.token_id)) for row in range(6)]
    rows = t5.greedy(t5.load_t5(folder), [ids] * 6, sites, scaled, limit=8)
    wanted = [tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]
    verbalizer = nla_megatron.Verbalizer(folder, **vars(layout_from(args)))
    assert verbalizer.explain(V[:6], temperature=0, max_new_tokens=8) == wanted
    assert any(wanted)


def a_dropped_verbalizer_frees_its_model_and_cache(folder, args):
    verbalizer = nla_megatron.Verbalizer(folder, **vars(layout_from(args)))
    verbalizer.explain(V[:2], max_new_tokens=4)
    wrapper = verbalizer._loaded.engine.controller.inference_wrapped_model
    held = [weakref.ref(wrapper.model), weakref.ref(wrapper.inference_context)]
    del verbalizer, wrapper
    gc.collect()
    assert [reference() for reference in held] == [None, None]
    rig = Rig(folder, args)  # and the next engine still captures its graphs
    assert said(rig.run(PROMPT, V[:1])) == rig.expected(PROMPT, V[:1])


def main():
    parser = ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+")
    add_layout_arguments(parser)
    args = parser.parse_args()
    use_layout(layout_from(args))
    checks = {}
    for name in args.names:
        check, model = name.rstrip("]").split("[")
        checks[name] = functools.partial(globals()[check], args.folder / model, args)
    run_checks(checks, Path(os.environ["REPORTS"], os.getenv("RANK", "0")))


if __name__ == "__main__":
    main()
