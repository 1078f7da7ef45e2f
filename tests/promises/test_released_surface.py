"""A program written against a release keeps working. Add to these tables, and never take away.

The server's routes are in tests/serving/test_server.py, which has a server.
"""

import argparse
import dataclasses
import inspect
import operator
from importlib import import_module

import pytest

import nla_megatron
from nla_megatron.data.sidecar import Sidecar
from tests.launch import python

EXPLAIN = "(self, vectors, *, temperature=1.0, top_p=1.0, max_new_tokens=256, seed=None)"
INJECTOR = "vectors, inj_id, left_id, right_id, seq_slice=None)"
SIGNATURES = {
    "Client": "(url, *, api_key=None, concurrency=256, timeout=600)",
    "Client.explain": EXPLAIN,
    "Verbalizer": """(model, *, sidecar=None, mode=None, injection_scale=None,
        tensor_model_parallel_size=1, pipeline_model_parallel_size=1, sequence_parallel=False)""",
    "Verbalizer.explain": EXPLAIN,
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
fve_baseline row_count provenance"""

LAYOUT = """--tensor-model-parallel-size=1 --pipeline-model-parallel-size=1 --sequence-parallel
--expert-model-parallel-size=1 --transformer-impl --bf16 --fp16 --nla-fp32"""
INJECTION = "--nla-sidecar --nla-mode --nla-inject-layer --nla-injection-scale"
SAMPLING = "--temperature=1.0 --top-p=1.0 --max-new-tokens=256"
COMMANDS = {
    "demo": "--output",
    "check": "DATA --tokenizer --nla-sidecar --seq-length",
    "extract": f"""MODEL TEXT --output --nla-extract-layer --document=line --text-column=text
        --id-column --held-out=0.1 --seed=0 --positions-per-document --min-context --max-context
        --whole-words --label-column --label-tokens --nearest-first --prompt-template --nla-mode
        --nla-injection-scale {LAYOUT}""",
    "convert": f"MODEL OUTPUT {INJECTION} --nla-extract-layer {LAYOUT}",
    "generate": f"MODEL --prompt --chat --vectors {SAMPLING} --top-k=0 --seed {INJECTION} {LAYOUT}",
    "serve": f"""MODEL --host=127.0.0.1 --port=5000 {INJECTION} --inference-max-seq-length
        --inference-dynamic-batching-max-requests --inference-dynamic-batching-max-tokens
        --inference-dynamic-batching-buffer-size-gb --cuda-graph-impl=local --nla-shard-logits
        {LAYOUT}""",
    "explain": f"""VERBALIZER DATA --text --base-model --reconstructor --output --html {SAMPLING}
        --seed=0 {INJECTION} --nla-extract-layer {LAYOUT}""",
    "score": f"RECONSTRUCTOR DATA --output --nla-sidecar {LAYOUT}",
}
"""Each flag with its default, where it has one."""
TRAINING = f"""--nla-inject --nla-data --nla-valid-data --nla-hf-model --nla-role {INJECTION}
--nla-freeze-embeddings --nla-extract-layer --nla-no-packing --nla-fp32"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_means_what_it_did(name):
    released = inspect.signature(eval(f"lambda {' '.join(SIGNATURES[name][1:-1].split())}: None"))
    today = inspect.signature(operator.attrgetter(name)(nla_megatron)).parameters
    assert name.partition(".")[0] in nla_megatron.__all__
    for place, old in enumerate(released.parameters.values()):
        assert (today[old.name].default, today[old.name].kind) == (old.default, old.kind)
        assert old.kind == old.KEYWORD_ONLY or list(today)[place] == old.name
    required = {new.name for new in today.values() if new.default is new.empty}
    assert required <= set(released.parameters)


def test_the_released_errors_and_a_sidecars_attributes_stay():
    assert issubclass(nla_megatron.InputError, ValueError)
    assert issubclass(nla_megatron.InjectionError, RuntimeError)
    assert set(SIDECAR.split()) <= {field.name for field in dataclasses.fields(Sidecar)}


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
