"""A program written against a release keeps working. Add to these tables, and never take away.

The server's routes are in tests/serving/test_server.py, which has a server.
"""

import argparse
import contextlib
import dataclasses
import inspect
import operator
from importlib import import_module

import pytest

import nla_megatron
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.rl.rollout import Rollout
from tests.launch import python

DRAWING = "temperature=1.0, top_p=1.0, max_new_tokens=256, seed=None)"
EXPLAIN = f"(self, vectors, *, layer=None, {DRAWING}"
INJECTOR = "vectors, inj_id, left_id, right_id, seq_slice=None)"
SIGNATURES = {
    "Client": "(url, *, api_key=None, concurrency=256, timeout=600)",
    "Client.explain": f"(self, vectors, *, {DRAWING}",
    "Extractor": "(model, *, layer, generates=False, adapter_base=None, **layout)",
    "Extractor.close": "(self)",
    "Extractor.entropies_at": "(self, ids, positions)",
    "Extractor.extract": "(self, text, *, add_generation_prompt=False)",
    "Extractor.generate": f"(self, prompt, *, steering=None, {DRAWING}",
    "Extractor.logits": "(self, text, *, replace=None, add_generation_prompt=False)",
    "Extractor.queue_vectors_at": "(self, ids, positions)",
    "Extractor.stream": f"(self, prompt, *, steering=None, {DRAWING}",
    "Extractor.stream_with_status": "(self, prompt, *, steering=None, as_answer=False, **sampling)",
    "Extractor.vectors_at": "(self, ids, positions)",
    "Extractor.vectors_by_layer": "(self, ids, position, layers)",
    "NLA": """(verbalizer, reconstructor=None, *, base_model=None, layer=None, minus=None,
        sidecar=None, generates=False, adapter_base=None, fp8=False, **layout)""",
    "NLA.close": "(self)",
    "NLA.read": f"(self, texts, *, at='all', roles=None, samples=1, {DRAWING}",
    "Reconstructor": "(model, *, sidecar=None, adapter_base=None, fp8=False, **layout)",
    "Reconstructor.close": "(self)",
    "Reconstructor.reconstruct": "(self, explanations, *, as_prompts=False, layer=None)",
    "Reconstructor.score": "(self, explanations, vectors, *, layer=None)",
    "Verbalizer": """(model, *, sidecar=None, mode=None, inject_layer=None, injection_scale=None,
        oracle=False, extract_layer=None, adapter_base=None, tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1, expert_model_parallel_size=1, sequence_parallel=False,
        transformer_impl=None, dtype=None, fp8=False)""",
    "Verbalizer.ask": f"(self, prompt, vectors=(), *, {DRAWING}",
    "Verbalizer.close": "(self)",
    "Verbalizer.explain": EXPLAIN,
    "Verbalizer.explain_with_status": EXPLAIN,
    "Verbalizer.stream": f"(self, vectors=(), *, prompt=None, layer=None, {DRAWING}",
    "inject_at_marked_positions": f"(input_ids, embeddings, {INJECTOR}",
    "karvonen_inject_in_residual": f"(input_ids, resid, {INJECTOR}",
    "install": "()",
    "load_sidecar": "(path)",
    "sample": """(logits, *, temperature=1.0, top_k=0, top_p=1.0, generator=None, vocab_size=None,
        group=None)""",
    "top_p_sampling_from_probs": "(probs, top_p, *, generator=None)",
    "use_triton_sampler": "(engine)",
}
SIDECAR = """kind role stage d_model extract_layer injection_scale scale_is_set mse_scale mse_is_raw
marker injection_char critic_suffix_ids av_template ar_template base_model mode inject_layer
fve_baseline row_count provenance special_tokens thinking layers shows_whitespace"""
RESULTS = {
    ("Extractor", "extract"): "tokens ids vectors",
    ("Reconstructor", "score"): "cosine mse fve shuffled_fve shuffled_cosine",
}

PRECISION = "--transformer-impl --bf16 --fp16 --nla-fp32"
LAYOUT = f"""--tensor-model-parallel-size=1 --pipeline-model-parallel-size=1 --sequence-parallel
--expert-model-parallel-size=1 --distributed-timeout-minutes {PRECISION}"""
INJECTION = """--nla-sidecar --nla-mode --nla-inject-layer --nla-injection-scale --nla-oracle
--nla-adapter-base"""
LORA = "--nla-lora-rank --nla-lora-alpha --nla-lora-targets"
SAMPLING = "--temperature=1.0 --top-p=1.0 --max-new-tokens=256"
CORPUS = "--document=line --text-column=text --dataset-config --split --id-column"
JUDGE = """--judge --judge-max-tokens --answers --api-base --api-key-variable --concurrency
--max-retries --extra-body"""
COMMANDS = {
    "demo": "--output",
    "make": f"""MODEL CORPUS --output --minutes=10 --layer --seed=0 --labeller --api-base --texts
        --text-tokens --vectors-per-text --shortest-label --longest-label --continuation-share
        --continuation-tokens --continuation-from --labelled-rows --reconstructor-template
        --injection-scale --lora-rank --train-batch --train-verbalizer-lr --train-reconstructor-lr
        --train-steps --verbalizer-epochs --reconstructor-epochs --rl-rows-share --rl-batch
        --group-size --rl-verbalizer-lr --rl-reconstructor-lr --rl-schedule --rl-steps --rl-adapters
        --explanation-tokens --shortest-cut --unsupported-penalty --kl-weight --checkpoint
        --micro-batch --writing-share --train-share --report-rows --report-seconds --extract-flags
        --label-flags --train-flags --rl-flags --evaluate-flags --nla-adapter-base {CORPUS}
        {LAYOUT}""",
    "check": "DATA --tokenizer --nla-sidecar --seq-length",
    "extract": f"""MODEL TEXT --output --nla-extract-layer --document=line --text-column=text
        --id-column --held-out=0.1 --seed=0 --positions-per-document --min-context --max-context
        --whole-words --label-column --label-tokens --nearest-first --prompt-template --nla-mode
        --nla-injection-scale --dataset-config --split --roles --shortest-label --show-whitespace
        --continuation-tokens --continuation-share --continuation-from --reconstructor-template
        --nla-adapter-base {LAYOUT}""",
    "label": f"""DATA --output --labeller --limit --answers --shares=25,25,50 --seed=0 --instruction
        --instruction-file --answer-start --stop --temperature=1.0 --max-new-tokens=300 --api-base
        --api-key-variable --concurrency --max-retries --extra-body --nla-adapter-base {LAYOUT}""",
    "rl": f"""--nla-verbalizer --nla-reconstructor --nla-data --nla-valid-data --save --nla-reward
        --global-batch-size --nla-group-size --nla-max-new-tokens --nla-kl-coef
        --nla-length-penalty --nla-max-logprob-gap --seed --train-iters --lr
        --nla-reconstructor-lr --lr-warmup-iters --min-lr --weight-decay --clip-grad
        --micro-batch-size --lr-decay-style --use-distributed-optimizer
        --recompute-granularity --eval-interval --nla-eval-rows --save-interval
        --nla-save-minutes --tensorboard-dir --wandb-project --wandb-exp-name --wandb-save-dir
        --wandb-entity --inference-dynamic-batching-max-requests --nla-inject --nla-extract-layer
        --inference-dynamic-batching-buffer-size-gb --nla-shortest-cut --nla-unsupported-penalty
        --nla-patience --nla-minutes --nla-continue-adapters {LORA} {INJECTION} {LAYOUT}""",
    "convert": f"MODEL OUTPUT --merge --report {INJECTION} --nla-extract-layer {LAYOUT}",
    "generate": f"""MODEL --prompt --chat --vectors {SAMPLING} --top-k=0 --seed --nla-fp8
        {INJECTION} {LAYOUT}""",
    "serve": f"""MODEL --host=127.0.0.1 --port=5000 {INJECTION} --inference-max-seq-length
        --inference-dynamic-batching-max-requests --inference-dynamic-batching-max-tokens
        --inference-dynamic-batching-buffer-size-gb --cuda-graph-impl=local --nla-shard-logits
        --nla-extract-layer --nla-fp8 {LAYOUT}""",
    "explain": f"""VERBALIZER DATA --text --chat --base-model --reconstructor --output --html
        --directions --names --around --around-rows --strength --samples=1 --nla-fp8
        {SAMPLING} --seed=0 {INJECTION} --nla-extract-layer {LAYOUT}""",
    "score": f"RECONSTRUCTOR DATA --output --nla-sidecar --nla-adapter-base --nla-fp8 {LAYOUT}",
    "evaluate": f"""DATA --reconstructor --verbalizer --output --against --base-model --temperature
        --top-p --max-new-tokens --seed --judge-rows --nla-extract-layer --nla-fp8 {JUDGE}
        {INJECTION} {LAYOUT}""",
    "scan": f"""VERBALIZER CORPUS --output --reconstructor --base-model --minus --vectors --keep
        --skip-bad --at=all --roles --max-context --too-long=cut --samples=1 --seed=0
        --nla-extract-layer --nla-fp8 {CORPUS} {SAMPLING} {INJECTION} {LAYOUT}""",
    "search": f"""SCAN --regex --ask --contrast --by --min-samples --html --hits --workspace-bench
        --nla-adapter-base {JUDGE} {LAYOUT}""",
    "explore": f"""VERBALIZER --reconstructor --base-model --host=127.0.0.1 --port=5100 {INJECTION}
        --nla-extract-layer --scan --nla-fp8 {PRECISION}""",
}
"""Each flag with its default, where it has one."""
TRAINING = f"""--nla-inject --nla-data --nla-valid-data --nla-hf-model --nla-role {INJECTION} {LORA}
--nla-freeze-embeddings --nla-extract-layer --nla-no-packing --nla-fp32 --nla-no-prompt-sharing
--nla-verbose --nla-save-minutes --nla-minutes --nla-cut-explanations"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_means_what_it_did(name):
    released = inspect.signature(eval(f"lambda {' '.join(SIGNATURES[name][1:-1].split())}: None"))
    today = inspect.signature(operator.attrgetter(name)(nla_megatron)).parameters
    assert name.partition(".")[0] in nla_megatron.__all__
    for place, old in enumerate(released.parameters.values()):
        assert (today[old.name].default, today[old.name].kind) == (old.default, old.kind)
        assert old.kind >= old.KEYWORD_ONLY or list(today)[place] == old.name
    required = {new.name for new in today.values() if new.default is new.empty}
    assert required <= set(released.parameters)


def test_the_released_errors_and_a_sidecars_attributes_stay():
    assert issubclass(nla_megatron.InputError, ValueError)
    assert issubclass(nla_megatron.InjectionError, RuntimeError)
    assert set(SIDECAR.split()) <= {field.name for field in dataclasses.fields(Sidecar)}


@pytest.mark.parametrize(("role", "method"), RESULTS)
def test_a_role_is_a_context_manager_and_its_result_keeps_its_attributes(role, method):
    kind = getattr(nla_megatron, role)
    result = inspect.signature(getattr(kind, method), eval_str=True).return_annotation
    assert set(RESULTS[role, method].split()) <= {f.name for f in dataclasses.fields(result)}
    assert issubclass(kind, contextlib.AbstractContextManager)


def test_a_reward_function_is_given_what_it_was():
    names = {*dir(Rollout), *(field.name for field in dataclasses.fields(Rollout))}
    assert {"text", "explanation", "is_well_formed", "length", "vector", "row"} <= names
    assert {"context", "layer"} <= names


@pytest.mark.parametrize("command", COMMANDS)
def test_a_released_command_takes_its_flags_with_their_defaults(command):
    import_module(f"nla_megatron.cli.{command}").add_arguments(parser := argparse.ArgumentParser())
    flags = {flag: action for action in parser._actions for flag in action.option_strings}
    words = COMMANDS[command].split()
    positionals = [action.dest.upper() for action in parser._actions if not action.option_strings]
    assert positionals == [word for word in words if word.isupper()]
    for flag, _, default in (word.partition("=") for word in words if word.startswith("--")):
        assert flag in flags
        assert not default or str(flags[flag].default) == default, flag


@pytest.mark.parametrize("command", ["train", "verify"])
def test_the_training_commands_take_their_released_flags(command):
    listed = python("-m", "nla_megatron", command, "--help").stdout.split()
    assert set(TRAINING.split()) <= set(listed)
