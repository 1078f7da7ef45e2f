"""A server script that knows nothing of us, under the launcher with `--nla-inject`."""

import signal
from pathlib import Path

import httpx
import pytest

from nla_megatron import Client, InputError
from tests.launch import python
from tests.serving.servers import assert_all_end, running
from tests.tiny import tiny_vectors
from tests.verbalizers import PROMPT, Reference, chat

SCRIPT = Path(__file__).with_name("plain_server.py")
SHAPE = """--num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4
--group-query-attention --num-query-groups 2 --normalization RMSNorm --norm-epsilon 1e-6 --swiglu
--disable-bias-linear --add-qkv-bias --max-position-embeddings 512 --seq-length 512
--micro-batch-size 1 --vocab-size 264 --transformer-impl local
--no-bias-swiglu-fusion --no-bias-dropout-fusion --tokenizer-type HuggingFaceTokenizer"""
V = tiny_vectors(6)


@pytest.fixture(scope="module")
def server(verbalizers, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("script"), verbalizers / "qwen2-add"
    python("-m", "nla_megatron", "convert", model, folder / "checkpoint", "--nla-fp32")
    flags = [*SHAPE.split(), "--tokenizer-model", model, "--load", folder / "checkpoint"]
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
