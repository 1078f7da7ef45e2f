"""Requests for a tiny verbalizer: good ones, bad ones, and a load that mixes them."""

import base64
import contextlib
import functools
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nla_megatron.data.vectors import to_base64
from nla_megatron.prompts.templates import INJECT
from tests.tiny import WIDTH, tiny_vectors
from tests.verbalizers import PROMPT

SERVER_FLAGS = [
    "--nla-fp32",
    "--inference-max-seq-length=256",
    "--inference-dynamic-batching-buffer-size-gb=0.002",  # so that load recycles cached blocks
]
V = tiny_vectors(100)
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 8}
LOAD_PROMPT = f"{PROMPT} something that"  # long enough for the vector's block to be cached
SECRET = 0.123456
"""In the bad requests' vectors, to show that no answer or log repeats them."""


def nla(*vectors):
    return {"nla": {"vectors": [v.tolist() if hasattr(v, "tolist") else v for v in vectors]}}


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
    "must be a list of vectors": {"nla": {"vectors": "AAAA"}},
    'must be {"vectors"': {"nla": GOOD},
    "temperature must be a finite": {"temperature": "0.5"},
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
    "must be true or false": {"return_tokenized_data": 2**64},
    "seed must be an integer": {"seed": "7"},
    "stop must be a string": {"stop": [7]},
    "stop strings must be valid": {"stop": "\ud800"},
    "stop_token_ids must be a list": {"stop_token_ids": 7},
    "streaming_interval must be": {"streaming_interval": 0},
    "stream_options must be an object": {"stream_options": True},
    "start with _ are reserved": {"offload_params": {"_nla_vectors": ""}},
    "frequency_penalty must be from -2 to 2": {"frequency_penalty": 2.5},
    "presence_penalty must be": {"presence_penalty": float("nan")},
    "logit_bias takes ids from 0 to 258": {"logit_bias": {"259": 1}},
    "logit_bias must give": {"logit_bias": {"cat": 1}},
    "a bias from -100 to 100": {"logit_bias": {"7": 101}},
    "repetition_penalty is not supported": {"repetition_penalty": 1.2},
    "not valid Unicode": {"prompt": "\ud800"},
}
BAD_COMPLETIONS = {
    "token ids must be": {"prompt": [5, 259], "nla": None},
    "ids must be from 0": {"prompt": [[-1]], "nla": None},
    "has no tokens": {"prompt": [[]], "nla": None},
    "prompt is missing": {"prompt": []},
    "must be text, or a list": {"prompt": 7},
    "prompts times n": {"prompt": ["a", "b"], "n": 513, "nla": None},
    "one prompt with vectors": {"prompt": [PROMPT, PROMPT]},
    "0 to 20 top tokens": {"logprobs": 10**6},
    "logprobs of 0 to 20": {"logprobs": -1},
    "not for the prompt": {"logprobs": 1, "echo": True},
}


def bad_body(cause, **fields):
    return {"prompt": PROMPT} | nla(GOOD) | GREEDY | (BAD | BAD_COMPLETIONS)[cause] | fields


@functools.cache
def _answers(reference):
    return [reference.answer(LOAD_PROMPT, [v], new=4) for v in V]


def send_load(server, reference, numbers):
    """Send a request for each number, 256 at a time: a tenth bad, and a twentieth hanging up."""
    wanted = _answers(reference)

    def send(number):
        chance, which = random.Random(number).random(), number % len(V)
        # Rescaling undoes the factor, but the cache sees a vector that it has never had.
        body = {"prompt": LOAD_PROMPT, "logprobs": 0} | nla(V[which] * (1 + number / 100)) | GREEDY
        connection = server.connect()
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
            response = connection.getresponse()
            assert response.status == 200, (number, response.status, response.read())
            [answer] = json.load(response)["choices"]
            assert answer["generation_token_ids"] == wanted[which][0]
            assert answer["generation_log_probs"] == pytest.approx(wanted[which][1], abs=1e-3)
        connection.close()

    with ThreadPoolExecutor(256) as pool:
        try:
            list(pool.map(send, numbers))
        except Exception as error:
            error.add_note(f"The server's output ends:\n{server.output[-9000:]}")
            raise
