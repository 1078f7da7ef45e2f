"""`nla-megatron serve` on a tiny model: one real server, which the last test stops."""

import base64
import contextlib
import functools
import http.client
import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from nla_megatron import Client, InputError
from nla_megatron.formats.prompts import INJECT
from nla_megatron.serving.vectors import to_base64
from tests.launch import python
from tests.serving.servers import assert_all_end, running
from tests.serving.support import PREAMBLE, PROMPT, Reference, chat
from tests.tiny import WIDTH, tiny_vectors

V = tiny_vectors(100)
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 8}
SECRET = 0.123456
"""In the bad requests' vectors, to show that no answer or log repeats them."""


@pytest.fixture(scope="module")
def server(verbalizers, tmp_path_factory):
    flags = [
        "--nla-fp32",
        "--inference-max-seq-length=256",
        "--inference-dynamic-batching-buffer-size-gb=0.002",  # small, so that load evicts
    ]
    folder = tmp_path_factory.mktemp("server")
    with running(folder, "serve", verbalizers / "llama-replace", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def reference(verbalizers):
    return Reference(verbalizers / "llama-replace")


def nla(*vectors):
    return {"nla": {"vectors": [v.tolist() if hasattr(v, "tolist") else v for v in vectors]}}


def test_completions_take_lists_base64_and_token_ids(server, reference):
    create = server.openai().completions.create
    for prompt, body, vector in [
        (PROMPT, nla(V[0]), V[0]),
        (PROMPT, nla(to_base64(V[1])), V[1]),
        (reference.ids(PROMPT), nla(V[2]), V[2]),
        ([PROMPT.replace(INJECT, "ω")], nla(V[3]), V[3]),
    ]:
        answer = create(prompt=prompt, extra_body=body, logprobs=0, **GREEDY).choices[0]
        tokens, log_probs = reference.answer(PROMPT, [vector])
        assert answer.generation_token_ids == tokens
        assert answer.generation_log_probs == pytest.approx(log_probs, abs=1e-3)
        assert answer.text == reference.text(PROMPT, [vector])


def test_requests_share_the_text_before_the_marker(server):
    answers = [server.post(json={"prompt": PROMPT} | nla(v) | GREEDY).json() for v in V[4:6]]
    assert answers[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == len(PREAMBLE) // 16 * 16


@pytest.mark.parametrize(
    "messages", [chat(PROMPT), chat(PROMPT, "a cat", f"And <c>{INJECT * 2}</c>?")], ids=len
)
def test_chats_are_injected_whether_streamed_or_not(server, reference, messages):
    vectors = V[: str(messages).count(INJECT)]
    request = {"messages": messages, "extra_body": nla(*vectors), **GREEDY}
    create = server.openai().chat.completions.create
    wanted = reference.text(messages, vectors)
    assert [choice.message.content for choice in create(**request, n=2).choices] == [wanted] * 2
    *_, last = create(**request, stream=True)
    assert last.choices[0].generation_token_ids == reference.answer(messages, vectors)[0]


def test_a_streamed_completion_is_injected(server, reference):
    create = server.openai().completions.create
    chunks = list(create(prompt=PROMPT, extra_body=nla(V[0]), stream=True, **GREEDY))
    assert len(chunks) > 2
    assert chunks[-1].choices[0].generation_token_ids == reference.answer(PROMPT, V[:1])[0]


def test_text_with_neither_marker_nor_vectors_is_served_plain(server, reference):
    answer = server.openai().completions.create(prompt=["one", "two ω"], **GREEDY)
    assert answer.choices[0].text == reference.text("one")
    assert len(answer.choices) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": None},
        {"top_p": 1},
        {"top_p": 0.9, "top_k": 5},
        {"top_k": 10**6},
        {"temperature": 1e-45},
        {"seed": 2**63 - 1},
        {"max_tokens": 0},
        {"stop": "<s>"},
        {"max_tokens": 10**6, "ignore_eos": True},
        {"stop": ["x"], "logprobs": 20, "echo": False},
    ],
    ids=str,
)
def test_unusual_sampling_settings_are_served(server, fields):
    response = server.post(json={"prompt": PROMPT, "max_tokens": 2} | nla(V[0]) | fields)
    assert response.status_code == 200, response.text


GOOD = [SECRET] * WIDTH
BAD = {
    "has width 31": nla(GOOD[1:]),
    "vector 1 has width 33": nla(GOOD, to_base64(np.ones(33))),
    "1 marker(s), but 2 vector(s)": nla(GOOD, GOOD),
    "1 marker(s), but 0 vector(s)": {"nla": None},
    "0 marker(s), but 1 vector(s)": {"prompt": "no marker"},
    "of which 0 became sites": {"prompt": f"a stray {INJECT}", "nla": None},
    "of which 1 became sites": {"prompt": f"{PROMPT} {INJECT}"},
    "vector 0 is not finite": nla([float("nan"), *GOOD[1:]]),
    "is not finite: it holds": nla([1e39, *GOOD[1:]]),
    "its norm overflows": nla([1e30] * WIDTH),
    "not finite in float32": nla([10**400, *GOOD[1:]]),
    "is not base64": nla("not base64!"),
    "of little-endian float32": nla(base64.b64encode(b"12345").decode()),
    "flat list of numbers": nla([str(SECRET)] * WIDTH),
    "Send one vector as [[": nla(*GOOD),
    "with no other key": {"nla": {"vector": GOOD}},
    "the limit is 1024": nla(*[[]] * 1025),
    '"input_embeds" is not read': {"input_embeds": [GOOD]},
    "temperature must be 0 or more": {"temperature": -1},
    "top_k must be a finite number": {"top_k": 2**40},
    "top_p must be from 0 to 1": {"top_p": 7},
    "n must be from 1": {"n": 10**9},
    "at most 4096 characters": {"stop": ["x"] * 5000},
    "none may be empty": {"stop": [""]},
    "token ids must be from 0 to 258": {"stop_token_ids": [2**70]},
    "maximum context length": {"prompt": "long " * 60 + PROMPT},
    "far over the maximum": {"prompt": "long " * 10**4},
    "not valid Unicode": {"prompt": "\ud800"},
}
BAD_COMPLETIONS = {
    "token ids must be": {"prompt": [5, 259], "nla": None},
    "ids must be from 0": {"prompt": [[-1]], "nla": None},
    "has no tokens": {"prompt": [[]], "nla": None},
    "one prompt with vectors": {"prompt": [PROMPT, PROMPT]},
    "0 to 20 top tokens": {"logprobs": 10**6},
    "not for the prompt": {"logprobs": 1, "echo": True},
}


def bad_body(cause, **fields):
    return {"prompt": PROMPT} | nla(GOOD) | GREEDY | (BAD | BAD_COMPLETIONS)[cause] | fields


@pytest.mark.parametrize("cause", BAD | BAD_COMPLETIONS)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, cause):
    for stream in (False, True):
        body = bad_body(cause, stream=stream)
        routes = {"completions": body}
        if cause in BAD:
            routes["chat/completions"] = body | {"messages": chat(body["prompt"])}
        for route, body in routes.items():
            response = server.post(route, content=json.dumps(body))
            assert response.status_code == 400, response.text
            assert cause in response.json()["error"]["message"]
            assert str(SECRET) not in response.text


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 10**5], ids=len)
def test_a_body_that_is_no_json_object_gets_a_400(server, body):
    response = server.post(content=body)
    assert (response.status_code, "JSON" in response.text) == (400, True)


def test_a_chat_with_an_image_is_refused(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    response = server.post("chat/completions", json={"messages": chat([image])})
    assert (response.status_code, "text and vectors only" in response.text) == (400, True)


def test_a_huge_body_gets_a_413_before_it_is_sent(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/v1/completions", b"{", {"Content-Length": str(65 * 2**20)})
    response = connection.getresponse()
    assert (response.status, b"64 MiB" in response.read()) == (413, True)


def test_a_vector_sent_to_any_route_is_injected_or_refused(server, reference):
    body = {"prompt": PROMPT, "messages": chat(PROMPT)} | nla(V[0]) | GREEDY
    for prefix in ("", "/v1"):
        post = functools.partial(httpx.Client(base_url=server.url + prefix).post, json=body)
        assert post("completions").json()["choices"][0]["text"] == reference.text(PROMPT, V[:1])
        message = post("chat/completions").json()["choices"][0]["message"]
        assert message["content"] == reference.text(chat(PROMPT), V[:1])
        for route in ("health", "start_profile", "stop_profile", "nla", "embeddings", "api"):
            assert post(route).status_code in (400, 404, 405)


def test_the_client_returns_explanations_in_order(server, reference):
    client = Client(f"{server.url}/v1/", concurrency=8)
    wanted = [reference.text(chat(PROMPT), [v]).strip() for v in V[:12]]
    assert len(set(wanted)) > 6
    assert client.explain(V[:12], temperature=0, max_new_tokens=8) == wanted
    hot = {"temperature": 4.0, "max_new_tokens": 8}
    assert client.explain(V[:3], seed=1, **hot)[1:] == client.explain(V[1:3], seed=2, **hot)
    with pytest.raises(InputError, match="width 31"):
        client.explain(V[:, 1:])
    with pytest.raises(InputError, match="400: temperature must be"):
        client.explain(V[0], temperature=-1)


def test_the_client_imports_no_torch():
    script = "import sys; from nla_megatron import Client; print('torch' in sys.modules)"
    assert python("-c", script).stdout == "False\n"


def test_a_second_server_refuses_to_share_the_port(server, verbalizers):
    port = server.url.rpartition(":")[2]
    ended = python("-m", "nla_megatron", "serve", verbalizers, "--port", port, check=False)
    assert (ended.returncode, f"cannot listen on 127.0.0.1:{port}" in ended.stderr) == (1, True)


def test_under_load_each_good_request_gets_its_own_answer(server, reference):
    prompt = f"{PROMPT} something that"  # long enough for the vector's block to be cached
    wanted = [reference.answer(prompt, [v], new=4) for v in V]
    address = server.url.removeprefix("http://")

    def send(number):
        chance, which = random.Random(number).random(), number % len(V)
        # Rescaling undoes the factor, but the cache sees a vector that it has never had.
        body = {"prompt": prompt, "logprobs": 0} | nla(V[which] * (1 + number / 100)) | GREEDY
        connection = http.client.HTTPConnection(address, timeout=900)
        if chance < 0.1:
            cause = list(BAD)[number % len(BAD)]
            connection.request("POST", "/v1/completions", json.dumps(bad_body(cause)))
            assert connection.getresponse().status == 400
        elif chance < 0.15:
            leaving = body | {"max_tokens": 100, "stream": chance < 0.125}
            connection.request("POST", "/v1/completions", json.dumps(leaving))
            connection.sock.settimeout(0.05 * (number % 8) + 0.001)
            with contextlib.suppress(TimeoutError):
                connection.sock.recv(1, socket.MSG_PEEK)
        else:
            connection.request("POST", "/v1/completions", json.dumps(body | {"max_tokens": 4}))
            [answer] = json.load(connection.getresponse())["choices"]
            assert answer["generation_token_ids"] == wanted[which][0]
            assert answer["generation_log_probs"] == pytest.approx(wanted[which][1], abs=1e-3)
        connection.close()

    def megabytes_after(numbers):
        with ThreadPoolExecutor(256) as pool:
            list(pool.map(send, numbers))
        return sum(process.memory_info().rss for process in server.processes()) / 2**20

    warm = megabytes_after(range(600))
    after = megabytes_after(range(600, 2600))
    # A measurement, shown by `pytest -rP`: it varies too much from run to run to pass or fail on.
    print(f"resident memory: {warm:.0f} MiB warm, {after:.0f} MiB after 2,000 more requests")


def test_sigterm_stops_the_server_cleanly_and_its_log_holds_no_vector(server):
    processes = server.processes()
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(120) == 0, server.output
    assert_all_end(processes)
    assert "Traceback" not in server.output, server.output
    assert str(SECRET) not in server.output
