"""`nla-megatron serve` on a tiny model: one real server, which the last test stops."""

import functools
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from nla_megatron import Client, InputError
from nla_megatron.data.vectors import to_base64
from nla_megatron.prompts.templates import INJECT
from nla_megatron.serving.client import PLACES_HEADER
from tests.generation.processing import processed_answer
from tests.launch import python
from tests.serving.asking import WAYS, ask
from tests.serving.servers import assert_all_end, running
from tests.serving.traffic import (
    BAD,
    BAD_COMPLETIONS,
    GREEDY,
    SECRET,
    SERVER_FLAGS,
    V,
    bad_body,
    nla,
    send_load,
)
from tests.verbalizers import PREAMBLE, PROMPT, Reference, chat

WRONG_IDS = {"prompt_token_ids": [5], "generation_token_ids": ["six"]}


@pytest.fixture(scope="module")
def server(verbalizers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with running(folder, "serve", verbalizers / "llama-replace", *SERVER_FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def reference(verbalizers):
    return Reference(verbalizers / "llama-replace")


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


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_biases_and_penalties_give_hugging_faces_answers_in_one_batch(
    server, reference, route, stream
):
    prompt, length = PROMPT if route == "completions" else chat(PROMPT), 24
    plain, _ = processed_answer(reference, prompt, V[:1], length)
    likes = {"logit_bias": {"70": 9, "71": 8.5, "72": 8}}  # so that there are repeats to punish
    settings = [
        {},
        {"logit_bias": {str(plain[0]): -100}},
        likes,
        likes | {"frequency_penalty": 1.5},
        likes | {"presence_penalty": 1.5},
        likes | {"frequency_penalty": -0.5, "presence_penalty": 2},
    ]
    request = nla(V[0]) | {"max_tokens": length, "ignore_eos": True, "logprobs": 0}

    def answer(fields):
        return ask(server, route, stream, PROMPT, **request, **fields).answers[0]

    with ThreadPoolExecutor(len(settings)) as pool:
        answers = list(pool.map(answer, settings))
    for fields, got in zip(settings, answers, strict=True):
        tokens, log_probs = processed_answer(reference, prompt, V[:1], length, **fields)
        assert (got.ids, got.log_probs) == (tokens, pytest.approx(log_probs, abs=1e-3))
    assert len({tuple(got.ids) for got in answers}) == len(settings)


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_each_of_n_answers_gets_the_vector_and_a_seed_of_its_own(server, route, stream):
    def draws(**fields):
        reply = ask(server, route, stream, PROMPT, temperature=2, **nla(V[0]), **fields)
        return [answer.ids for answer in reply.answers]

    assert (three := draws(n=3, seed=-1)) == [draws(seed=seed)[0] for seed in (-1, 0, 1)]
    assert len(set(map(tuple, three))) == 3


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


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (chat([{"type": "image_url", "image_url": {"url": "data:,"}}]), "text and vectors only"),
        (chat(7), "content must be text"),
        (None, "must be a list"),
        ([], "one or more"),
        (chat("x") * 300, "far over the maximum"),
        ([{"role": "\ud800", "content": "x"}], "not valid Unicode"),
        ([{"role": "user " * 1_600_000, "content": "x"}], "far over the maximum"),
        ([*chat("x"), {"role": "assistant"} | WRONG_IDS], "token ids must be"),
        ([{"content": "who says this?"}], "with a role"),
        ([{"role": "tool", "content": "42"}], "a tool cannot begin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_chat_that_the_model_cannot_read_gets_a_400(server, messages, cause):
    for stream in (False, True):
        body = json.dumps({"messages": messages, "stream": stream})
        response = server.post("chat/completions", content=body)
        assert response.status_code == 400
        assert cause in response.json()["error"]["message"]


def test_a_huge_body_gets_a_413_before_it_is_sent(server):
    connection = server.connect(timeout=60)
    connection.request("POST", "/v1/completions", b"{", {"Content-Length": str(65 * 2**20)})
    response = connection.getresponse()
    assert (response.status, b"64 MiB" in response.read()) == (413, True)
    assert response.will_close


@pytest.mark.parametrize(("route", "status"), [("/v1/embeddings", 404), ("/health", 405)])
def test_a_refusal_that_needs_no_body_leaves_the_connection_usable(server, route, status):
    assert server.statuses_with_a_late_body(route) == [status, 200]


def test_the_server_lets_go_of_a_connection_that_its_client_closed(server):
    connection = server.connect()
    connection.request("GET", "/health")
    connection.getresponse().read()
    connection.sock.shutdown(socket.SHUT_WR)
    connection.sock.settimeout(20)  # an idle connection would be closed anyway, after 30
    assert connection.sock.recv(1) == b""


def test_a_vector_sent_to_any_route_is_injected_or_refused(server, reference):
    body = {"prompt": PROMPT, "messages": chat(PROMPT)} | nla(V[0]) | GREEDY
    for prefix in ("", "/v1"):
        post = functools.partial(httpx.Client(base_url=server.url + prefix).post, json=body)
        assert post("completions").json()["choices"][0]["text"] == reference.text(PROMPT, V[:1])
        message = post("chat/completions").json()["choices"][0]["message"]
        assert message["content"] == reference.text(chat(PROMPT), V[:1])
        for route in ("health", "start_profile", "stop_profile", "nla", "embeddings", "api"):
            assert post(route).status_code in (400, 404, 405)


def test_the_released_routes_answer_as_they_did(server):
    """The completions' routes are in the test above."""
    assert httpx.get(f"{server.url}/v1/nla").json() == {"d_model": 32, "prompt": PROMPT}
    for prefix in ("", "/v1"):
        assert httpx.get(f"{server.url}{prefix}/health").status_code == 200
        for route in ("start_profile", "stop_profile"):
            assert httpx.get(f"{server.url}{prefix}/{route}").status_code == 405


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


def test_the_clients_answers_do_not_depend_on_how_many_vectors_a_request_takes(server, monkeypatch):
    """A server that does not say its size is an older one, with only OpenAI's routes."""
    send, sent, cuda = httpx.request, [], torch.cuda.is_available()

    def explain(places):
        def request(method, url, **options):
            response = send(method, url, **options)
            if method == "GET":
                assert response.headers.pop(PLACES_HEADER) == ("256" if cuda else "64")
                response.headers.update({PLACES_HEADER: places} if places else {})
            else:
                sent.append(url.rpartition("/")[2])
            return response

        sent.clear()
        monkeypatch.setattr(httpx, "request", request)
        return Client(server.url).explain(V[:11], temperature=4.0, max_new_tokens=8, seed=-3)

    one_by_one = explain(None)
    assert (len(set(one_by_one)), sent) == (11, ["completions"] * 11)
    assert (explain("512"), sent) == (one_by_one, ["explain"] * 3)


def test_each_vector_to_explain_is_answered_as_a_chat_of_its_own(server, reference):
    reply = server.post("nla/explain", json=nla(*V[:3]) | GREEDY | {"n": 2}).json()
    wanted = [reference.text(chat(PROMPT), [vector]) for vector in V[:3] for _ in range(2)]
    assert [choice["message"]["content"] for choice in reply["choices"]] == wanted
    assert reply["usage"]["prompt_tokens"] == 3 * len(reference.ids(chat(PROMPT)))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ([], "must be a JSON object"),
        ({}, "send the vectors to explain"),
        (nla(), "send the vectors to explain"),
        (nla(V[0], V[1, 1:]), "vector 1 has width 31"),
        (nla(*V[:3]) | {"n": 400}, "vectors times n must be at most 1024"),
        (nla(V[0]) | {"messages": chat(PROMPT)}, "asks the sidecar's prompt"),
        (nla(V[0]) | {"top_p": 7}, "top_p must be from 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_to_explain_gets_a_400(server, body, cause):
    response = server.post("nla/explain", json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_the_client_imports_no_torch():
    script = "import sys; from nla_megatron import Client; print('torch' in sys.modules)"
    assert python("-c", script, cold=True).stdout == "False\n"


def test_a_second_server_refuses_to_share_the_port(server, verbalizers):
    port = server.url.rpartition(":")[2]
    ended = python("-m", "nla_megatron", "serve", verbalizers, "--port", port, check=False)
    assert (ended.returncode, f"cannot listen on 127.0.0.1:{port}" in ended.stderr) == (1, True)


def test_under_load_each_good_request_gets_its_own_answer(server, reference):
    send_load(server, reference, range(2000))


def test_sigterm_stops_the_server_cleanly_and_its_log_holds_no_vector(server):
    processes = server.processes()
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(120) == 0, server.output
    assert_all_end(processes)
    assert "Traceback" not in server.output
    assert "INFO" not in server.output
    assert str(SECRET) not in server.output
