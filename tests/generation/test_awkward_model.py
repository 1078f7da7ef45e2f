"""Generating without a server from a model folder that is out of the ordinary."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nla_megatron.generation.engine_tokenizer import EngineTokenizer
from nla_megatron.generation.transcript import Transcript
from nla_megatron.generation.vocabulary import Vocabulary
from nla_megatron.weights.model_source import open_model
from tests.generation.awkward_model import ENDS, save_awkward_model
from tests.launch import python
from tests.tiny import save_tiny_model

ROLES = """
import json, sys, torch
from nla_megatron import Extractor, InputError, Verbalizer

def error_of(call, *args):
    try:
        call(*args)
    except InputError as error:
        return str(error)

verbalizer = Verbalizer(sys.argv[1], dtype=torch.float16)
drawn = verbalizer.ask("a cat", temperature=9, top_p=0, max_new_tokens=8)
greedy = verbalizer.ask("a cat", temperature=0, max_new_tokens=8)
extractor = Extractor(sys.argv[1], layer=1, dtype=torch.float16)
errors = [error_of(verbalizer.ask, "a boom"), error_of(extractor.extract, "a boom")]
print(json.dumps([errors, drawn, greedy, verbalizer.ask("a cat", temperature=0, max_new_tokens=8)]))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_awkward_model(tmp_path_factory.mktemp("awkward"))


@pytest.fixture(scope="module")
def outcome(model):
    printed = python("-c", ROLES, model).stdout.splitlines()[-1]
    names = ("errors", "drawn", "greedy", "afterwards")
    return SimpleNamespace(**dict(zip(names, json.loads(printed), strict=True)))


def test_a_verbalizer_that_overflows_raises_the_extractors_error_and_goes_on(outcome):
    ours, extractors = outcome.errors
    assert "not finite in torch.float16" in ours
    assert ours == extractors
    assert outcome.afterwards == outcome.greedy


def test_a_top_p_of_zero_is_greedy(outcome):
    assert outcome.drawn == outcome.greedy != ""


def test_generate_fails_with_that_error(model, outcome):
    ended = python(
        "-m", "nla_megatron", "generate", model, "--prompt=a boom", "--fp16", check=False
    )
    assert (ended.returncode, ended.stdout) == (1, "")
    assert outcome.errors[1] in ended.stderr


def test_the_end_tokens_are_config_jsons_unless_generation_config_has_some(tmp_path):
    def ends():
        return sorted(EngineTokenizer(open_model(tmp_path)).generation_config["eos_token_id"])

    save_awkward_model(tmp_path)
    assert ends() == ENDS
    (tmp_path / "generation_config.json").write_text("{}")
    assert ends() == ENDS
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert ends() == [1, 9]


@pytest.fixture(scope="module", params=["sentencepiece", "bytes"])
def tokenizer(request, model, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("tiny")) if request.param == "bytes" else model
    return EngineTokenizer(open_model(folder))


def texts(**sizes):
    return st.lists(st.sampled_from([" cat", "a", "t", " ", "é", "🦉"]), **sizes).map("".join)


@settings(deadline=None, derandomize=True, database=None)
@given(texts(max_size=12), st.lists(texts(min_size=1, max_size=2), max_size=3), st.booleans())
def test_a_transcript_ends_at_the_first_stop_and_takes_nothing_back(tokenizer, text, stops, keep):
    ids = tokenizer.tokenize(text)
    wanted = whole = tokenizer.detokenize(ids)
    for end in range(len(whole), 0, -1):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            wanted = whole[: end if keep else end - max(lengths)]
    transcript = Transcript(Vocabulary(tokenizer), continues=False, stops=stops, keep_stop=keep)
    promised = []
    for token in ids:
        transcript.add([token])
        promised.append(transcript.settled())
    assert transcript.text == wanted
    assert all(end <= len(wanted) and count <= len(transcript.ids) for end, count in promised)
