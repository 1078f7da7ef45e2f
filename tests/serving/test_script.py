"""A server script that knows nothing of us, under the launcher with `--nla-inject`."""

import signal
from pathlib import Path

import httpx
import pytest

from nla_megatron import Client, InputError
from tests.launch import python
from tests.serving.asking import ask
from tests.serving.servers import assert_all_end, running
from tests.tiny import tiny_tokenizer, tiny_vectors
from tests.verbalizers import PROMPT, Reference, chat

SCRIPT = Path(__file__).with_name("plain_server.py")
SHAPE = """--num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4
--group-query-attention --num-query-groups 2 --normalization RMSNorm --norm-epsilon 1e-6 --swiglu
--disable-bias-linear --add-qkv-bias --max-position-embeddings 512 --seq-length 512
--micro-batch-size 1 --vocab-size 264 --transformer-impl local
--no-bias-swiglu-fusion --no-bias-dropout-fusion --tokenizer-type HuggingFaceTokenizer"""
V = tiny_vectors(6)
CALL = "<tool_call><function=add><parameter=x>{}</parameter></function></tool_call>"
CALLING = f"hm</think>{CALL.format(1)}{CALL.format(2)}"
"""One token, in a row of the model's padding, so that a bias can make it say all this."""


@pytest.fixture(scope="module")
def server(verbalizers, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("script"), verbalizers / "qwen2-add"
    python("-m", "nla_megatron", "convert", model, folder / "checkpoint", "--nla-fp32")
    (tokenizer := tiny_tokenizer()).add_tokens([CALLING])
    tokenizer.save_pretrained(folder / "words")
    flags = [*SHAPE.split(), "--tokenizer-model", folder / "words", "--load", folder / "checkpoint"]
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    env = alone | {"NLA_API_KEY": "sesame"}
    with running(folder, SCRIPT, *flags, "--nla-inject", env=env) as server:
        yield server


def test_the_script_injects_as_its_checkpoints_sidecar_says(server, verbalizers):
    reference, create = (
        Reference(verbalizers / "qwen2-add"),
        server.openai("sesame").chat.completions.create,
    )
    for vector in V[:3]:
        body = {"nla": {"vectors": [vector.tolist()]}, "top_k": 5}
        # Top-k with top-p would end Megatron's own sampler. This top-p leaves one token.
        [answer] = create(
            model="any",
            messages=chat(PROMPT),
            max_tokens=8,
            top_p=1e-6,
            logprobs=True,
            extra_body=body,
        ).choices
        tokens, log_probs = reference.answer(chat(PROMPT), [vector])
        assert answer.message.generation_token_ids == tokens
        # The script's model keeps five rows of padding in its softmax, and Hugging Face's has none.
        reported = [token.logprob for token in answer.logprobs.content]
        assert reported == pytest.approx(log_probs, abs=0.02)


@pytest.mark.parametrize("stream", [False, True])
def test_the_scripts_parsers_find_reasoning_and_tool_calls(server, stream):
    request = {"logit_bias": {"259": 100}, "max_tokens": 1, "stop_token_ids": [259]}
    tools = [{"type": "function", "function": {"name": "add"}}]

    def calls(**fields):
        [answer] = ask(server, "chat", stream, "hi", key="sesame", **request, **fields).answers
        assert answer.reasoning == "hm"
        return answer.finish_reason, answer.arguments

    both = ['{"x": "1"}', '{"x": "2"}']
    assert calls(tools=tools) == calls(tools=tools, tool_choice="required") == ("tool_calls", both)
    assert calls(tools=tools, parallel_tool_calls=False) == ("tool_calls", both[:1])
    assert calls() == calls(tools=tools, tool_choice="none") == ("stop", [])


def test_a_resent_answer_keeps_its_reasoning_until_its_calls_are_changed(server):
    create = server.openai("sesame").chat.completions.create
    request = {"model": "any", "logit_bias": {"259": 100}, "max_tokens": 1}
    request["tools"] = [{"type": "function", "function": {"name": "add"}}]
    messages = chat("hi")
    for turn in range(3):
        answer = create(messages=messages, **request).choices[0].message.to_dict()
        assert answer["prompt_token_ids"].count(259) == turn
        messages += [answer, {"role": "tool", "content": "3"}]
    del messages[-2]["tool_calls"][0]
    assert 259 not in create(messages=messages, **request).choices[0].message.prompt_token_ids


@pytest.mark.parametrize("stream", [False, True])
def test_an_engine_that_keeps_all_logits_scores_the_echo(server, verbalizers, stream):
    reference = Reference(verbalizers / "qwen2-add")
    request = {"key": "sesame", "echo": True, "logprobs": 2, "max_tokens": 3}
    [answer] = ask(server, "completions", stream, "a cat", **request).answers
    wanted = reference.log_probs("a", [], reference.ids(" cat") + answer.ids)
    assert answer.tokens[:5] == list("a cat")
    assert answer.offsets[:6] == list(range(6))
    assert answer.log_probs == pytest.approx([None, *wanted], abs=0.02)
    assert [top and len(top) >= 2 for top in answer.tops] == [None] + [True] * 7


def test_with_an_api_key_only_the_health_route_is_open(server):
    assert httpx.get(f"{server.url}/health").status_code == 200
    assert server.post(json={"prompt": "x"}).status_code == 401
    assert server.statuses_with_a_late_body("/v1/completions") == [401, 200]
    with pytest.raises(InputError, match="401"):
        Client(server.url, api_key="wrong").explain(V)
    assert len(Client(server.url, api_key="sesame").explain(V, max_new_tokens=1)) == len(V)


def test_no_process_outlives_a_killed_engine(server):
    processes = server.processes()
    server.process.send_signal(signal.SIGKILL)
    assert_all_end(processes)
