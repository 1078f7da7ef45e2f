"""The two routes against OpenAI's definition, on one real server of an awkward model in fp16."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chats

from nla_megatron.data.sidecar_files import load_sidecar
from nla_megatron.serving.unsupported import NEUTRAL_VALUES
from tests.commands import run_here
from tests.generation.awkward_model import ENDS, awkward_tokenizer, id_of, save_awkward_model
from tests.labelling.service import TEXT, files_of, save_extraction
from tests.launch import ROOT
from tests.serving.asking import WAYS, ask
from tests.serving.servers import running
from tests.verbalizers import chat

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package, of completions
every_way = pytest.mark.parametrize(("route", "stream"), WAYS)
PATHS = {"completions": "completions", "chat": "chat/completions"}
CATS = {"logit_bias": {id_of("▁cat"): 100}, "max_tokens": 3}
MANUAL = (ROOT / "docs" / "serving.md").read_text("utf-8")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_awkward_model(tmp_path_factory.mktemp("awkward"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = [
        "--fp16",
        "--inference-max-seq-length=512",
        "--inference-dynamic-batching-max-requests=8",
    ]
    with running(tmp_path_factory.mktemp("server"), "serve", model, *flags, cold=False) as server:
        yield server


def documented():
    """Return what the manual's table says is done with each field, by route and field."""
    rows = re.findall(r"^\| (`.+`) \| (both|completions|chat) \| (\w+) \|", MANUAL, re.MULTILINE)
    return {
        (route, field): verdict
        for fields, routes, verdict in rows
        for field in re.findall(r"`(\w+)`", fields)
        for route in (PATHS if routes == "both" else [routes])
    }


TOOL = {"name": "add", "parameters": {"type": "object"}}
EXAMPLES = {
    "audio": {"format": "wav", "voice": "alloy"},
    "best_of": 3,
    "echo": True,
    "frequency_penalty": -2,
    "function_call": {"name": "add"},
    "functions": [TOOL],
    "logit_bias": CATS["logit_bias"],
    "logprobs": True,
    "max_completion_tokens": 0,
    "max_tokens": 1,
    "messages": chat("a dog"),
    "metadata": {"run": "7"},
    "modalities": ["text", "audio"],
    "model": "another",
    "moderation": {"model": "omni-moderation-latest"},
    "n": 2,
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "a cat"},
    "presence_penalty": -2,
    "prompt": "a dog",
    "prompt_cache_key": "key",
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "high",
    "response_format": {"type": "json_object"},
    "safety_identifier": "ann",
    "seed": 2,
    "service_tier": "flex",
    "stop": list("abcdefghijklmnopqrstuvwxyz\N{REPLACEMENT CHARACTER}"),
    "store": True,
    "stream": False,
    "stream_options": {"include_usage": True},
    "suffix": "a dog",
    "temperature": 0,
    "tool_choice": "required",
    "tools": [{"type": "function", "function": TOOL}],
    "top_logprobs": 2,
    "top_p": 0.1,
    "user": "ann",
    "verbosity": "low",
    "web_search_options": {},
}
DEFAULTS = {field: values[0] for field, values in NEUTRAL_VALUES.items() if values}
DEFAULTS |= {"best_of": 1, "echo": False, "frequency_penalty": 0, "presence_penalty": 0, "n": 1}
DEFAULTS |= {"logit_bias": {}, "stop": [], "temperature": 1, "top_p": 1, "top_logprobs": 0}
DEFAULTS |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "store": False}


def said(server, route, **fields):
    """Return a seeded request's status and reply, less what differs each time."""
    request = {"prompt": "a cat", "messages": chat("a cat"), "model": "any", "stream": True}
    request |= {"seed": 1, "max_tokens": 16, "ignore_eos": True}
    request["logit_bias"] = {id_of("▁boom"): -100} | dict.fromkeys(range(8, 16), 3)
    response = server.post(PATHS[route], json=request | fields)
    return response.status_code, re.sub(r'"(id|created)":[^,]+', "", response.text)


def test_the_table_lists_each_field_of_the_openai_package():
    types = {"completions": completions, "chat": chats}
    assert documented().keys() == {
        (route, field)
        for route, module in types.items()
        for field in module.CompletionCreateParamsStreaming.__annotations__
    }


@pytest.mark.parametrize(("route", "field"), documented())
def test_the_server_does_with_each_field_what_the_table_says(server, route, field):
    """What the tool fields do with parsers is in test_script.py."""
    needed = {"logprobs": True} if field == "top_logprobs" else {}
    status, reply = said(server, route, **needed, **{field: EXAMPLES[field]})
    if status == 400 and json.loads(reply)["error"]["message"].startswith(field):
        verdict = "refused"
    else:
        assert status == 200, reply
        verdict = "ignored" if reply == said(server, route, **needed)[1] else "honoured"
    assert verdict == documented()[route, field]


@pytest.mark.parametrize("route", PATHS)
def test_defaults_and_nulls_change_nothing(server, route):
    plain = said(server, route, logit_bias=None, max_tokens=4)
    assert plain[0] == 200
    assert said(server, route, **DEFAULTS, max_tokens=4) == plain
    assert said(server, route, **dict.fromkeys([*DEFAULTS, *NEUTRAL_VALUES]), max_tokens=4) == plain


def test_the_manual_names_each_field_that_is_refused():
    assert [field for field in NEUTRAL_VALUES if f"`{field}`" not in MANUAL] == []


def test_the_openai_client_finds_the_model(server, model):
    models = server.openai().models
    assert [card.id for card in models.list()] == [models.retrieve(str(model)).id] == [str(model)]
    with pytest.raises(openai.NotFoundError, match="one model is"):
        models.retrieve("another")


@every_way
def test_a_reply_names_the_model_and_counts_each_prompt_once(server, model, route, stream):
    prompt = ["a cat", "a dog dog"] if route == "completions" else "a cat"
    one, three = (ask(server, route, stream, prompt, n=n, **CATS) for n in (1, 3))
    assert three.model == str(model)
    assert three.usage["prompt_tokens"] == one.usage["prompt_tokens"] >= 7
    assert three.usage["completion_tokens"] == 3 * len(three.answers) == 9 * len(one.answers)


@pytest.mark.parametrize("stream", [False, True])
def test_n_answers_to_each_prompt_come_in_order(server, stream):
    reply = ask(server, "completions", stream, ["a", "b"], n=2, echo=True, max_tokens=0)
    assert [answer.text for answer in reply.answers] == ["a", "a", "b", "b"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_keeps_its_first_space_and_a_chat_drops_it(server, stream):
    for prompt in ("a dog", awkward_tokenizer().encode("a dog")):
        [echo] = ask(server, "completions", stream, prompt, echo=True, **CATS).answers
        assert echo.text == "a dog cat cat cat"
    for route, text in [("completions", " cat cat cat"), ("chat", "cat cat cat")]:
        for logprobs in (None, 0):
            [answer] = ask(server, route, stream, "a dog", logprobs=logprobs, **CATS).answers
            assert answer.text == text
        assert b"".join(answer.bytes).decode() == text
        assert route == "chat" or answer.offsets == [0, 4, 8]


@every_way
@pytest.mark.parametrize(
    ("fields", "text", "count", "reason"),
    [
        ({"stop": "at c"}, " c", 1, "stop"),
        ({"stop": "at c", "include_stop_str_in_output": True}, " cat c", 2, "stop"),
        ({"stop": "at c", "max_tokens": 2}, " c", 1, "stop"),
        ({"stop": "at c", "streaming_interval": 3}, " c", 1, "stop"),
        ({"stop": "cat cat dog"}, " cat cat cat", 3, "length"),
        ({"stop": "dog cat"}, " cat cat cat", 3, "length"),  # the prompt is not searched
    ],
    ids=str,
)
def test_a_stop_string_cuts_text_and_log_probs_alike(
    server, route, stream, fields, text, count, reason
):
    [answer] = ask(server, route, stream, "a dog", logprobs=0, **CATS | fields).answers
    assert answer.text == (text.lstrip() if route == "chat" else text)
    assert (len(answer.ids), len(answer.log_probs), answer.finish_reason) == (count, count, reason)


@every_way
def test_a_special_token_can_be_a_stop_string(server, route, stream):
    [answer] = ask(server, route, stream, "a", logit_bias={0: 100}, stop="<s>").answers
    assert (answer.text, answer.finish_reason) == ("", "stop")


@every_way
@pytest.mark.parametrize("end", ENDS)
def test_each_end_token_of_config_json_ends_an_answer(server, route, stream, end):
    [answer] = ask(server, route, stream, "a", logit_bias={end: 100}, logprobs=0).answers
    assert (answer.ids, answer.text, answer.finish_reason) == ([end], "", "stop")
    assert route == "completions" or answer.bytes == [b""]


@every_way
def test_a_part_of_a_character_has_its_own_bytes(server, route, stream):
    fields = {"logit_bias": {id_of("<0xF0>"): 100}, "max_tokens": 2}
    [answer] = ask(server, route, stream, "a", logprobs=20, **fields).answers
    assert (answer.bytes, answer.text) == ([b"\xf0"] * 2, "\N{REPLACEMENT CHARACTER}" * 2)
    assert all(len(top) >= 20 for top in answer.tops)


@every_way
@pytest.mark.parametrize("top_p", [0, 1e-50])
def test_a_top_p_of_zero_takes_the_likeliest_token(server, route, stream, top_p):
    drawn = ask(server, route, stream, "a cat", temperature=1, top_p=top_p)
    assert drawn.answers == ask(server, route, stream, "a cat").answers


def test_a_resent_answer_keeps_its_tokens_only_while_the_chat_is_unchanged(server):
    def answer(messages, **fields):
        reply = server.post(PATHS["chat"], json={"messages": messages, "max_tokens": 1} | fields)
        return reply.raise_for_status().json()["choices"][0]["message"]

    def prompt(*messages):
        return answer([*messages, {"role": "user", "content": "so"}], **CATS)["prompt_token_ids"]

    # The tokenizer would write this letter with another token.
    ann, ben, letter = *chat("ann"), *chat("ben"), id_of("<0x61>")
    returned = answer([ann], logit_bias={letter: 100})
    bare = {"role": "assistant", "content": "a"}
    assert letter in prompt(ann, returned)
    assert prompt(ben, returned) == prompt(ben, bare)
    assert prompt(ann, returned | {"content": "b"}) == prompt(ann, bare | {"content": "b"})
    assert prompt(ben, bare, ann, returned) == prompt(ben, bare, ann, bare)


@every_way
def test_a_request_that_overflows_fails_alone(server, route, stream):
    def outcome(fields):
        try:
            return ask(server, route, stream, **fields).answers[0].text.strip()
        except openai.APIError as error:
            return error.body["message"]

    late = {"prompt": "a", "logit_bias": {id_of("▁boom"): 100}, "logprobs": 2}
    with ThreadPoolExecutor(8) as pool:
        requests = [{"prompt": "a boom"}, late, {"prompt": "a"} | CATS] * 4
        outcomes = list(pool.map(outcome, requests))
    assert "not finite in torch.float16. Use --bf16" in outcomes[0]
    assert outcomes == [outcomes[0], outcomes[0], "cat cat cat"] * 4


def test_a_prompt_that_overflows_leaves_no_nan_in_the_prefix_cache(server):
    start = "the same start for both " * 2
    assert server.post(json={"prompt": f"{start}a boom"} | CATS).status_code == 500
    assert server.post(json={"prompt": f"{start}a dog"} | CATS).status_code == 200


@every_way
def test_the_work_of_a_client_that_hangs_up_is_dropped(server, route, stream):
    """The prefix cache is the witness: it would hold the prompt, had any of the 1,024 run."""
    prompt = f"{route} {stream} {'never seen before ' * 3}"
    endless = CATS | {"max_tokens": 3000, "n": 1024, "model": "any"}
    with server.openai().completions.create(prompt="a", stream=True, **endless) as batch:
        next(batch)  # from here on the engine is full, and what comes must wait
        body = {"prompt": prompt, "messages": chat(prompt), "stream": stream} | endless
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{server.url}/v1/{PATHS[route]}", json=body, timeout=0.5)
        time.sleep(0.5)  # the two may have reached different front ends
    first, second = (ask(server, route, stream, prompt, **CATS).usage for _ in range(2))
    assert first["prompt_tokens_details"]["cached_tokens"] == 0
    assert second["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.mark.parametrize(("path", "status"), [("embeddings", 404), ("completions", 405)])
def test_any_other_error_is_json_too(server, path, status):
    response = httpx.get(f"{server.url}/v1/{path}")
    assert (response.status_code, list(response.json())) == (status, ["error"])


def test_label_takes_its_labels_from_this_server(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    texts, out = ["a cat", "a dog", "so"], tmp_path / "out"
    # It says "cat" until the penalty lets it end.
    steering = {"logit_bias": {id_of("▁cat"): 50, ENDS[0]: 44}, "frequency_penalty": 2}
    data = save_extraction(tmp_path / "data", [*texts, "too long " * 512])
    where = [data, "--output", out, "--labeller=awkward", f"--api-base={server.url}/v1"]
    asking = ["--instruction={text}", "--temperature=0", f"--extra-body={json.dumps(steering)}"]
    run_here("label", *where, *asking, "--shares=1,0,0")

    labels = {row[TEXT]: row["response"] for row in files_of(out)["av_sft"]}
    for text in texts:
        reply = server.post(
            PATHS["chat"], json={"messages": chat(text), "temperature": 0} | steering
        )
        answer = reply.json()["choices"][0]["message"]["content"].strip()
        assert (answer[:3], labels[text]) == ("cat", f"<explanation>\n{answer}\n</explanation>")
    counts = load_sidecar(out / "av_sft.parquet").provenance["labels"]["rows"]
    assert counts == {"labelled": 3, "refused": 1}
