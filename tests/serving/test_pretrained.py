"""A pretrained model behind the real server, asked by the stock `openai` client."""

import numpy as np
import pytest
import transformers

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.prompts.markers import choose_marker
from nla_megatron.prompts.templates import DEFAULT_AV_TEMPLATE, av_prompt
from tests.launch import python
from tests.serving.servers import assert_all_end, running
from tests.verbalizers import Reference, chat

pytestmark = pytest.mark.pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPLIT = [
    "--tensor-model-parallel-size=3",
    "--sequence-parallel",
    "--pipeline-model-parallel-size=2",
]


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    char, marker = choose_marker(tokenizer, DEFAULT_AV_TEMPLATE)
    fields = {"marker": marker, "injection_char": char, "av_template": DEFAULT_AV_TEMPLATE}
    path = tmp_path_factory.mktemp("sidecar") / "nla_meta.yaml"
    save_sidecar(Sidecar(kind="model", d_model=576, injection_scale=3.0, **fields), path)
    return path


@pytest.fixture(scope="module")
def cases(sidecar):
    """The embeddings of two words serve as vectors: the model was never trained to read others."""
    reference = Reference(MODEL, sidecar)
    table = reference.model.get_input_embeddings().weight.detach().numpy()
    vectors = [table[reference.tokenizer.encode(word)[0]] for word in (" Paris", " banana")]
    raw, messages = "The word <concept><INJECT></concept> means", chat(av_prompt(reference.sidecar))
    answers = [(v, reference.text(raw, [v]), reference.text(messages, [v])) for v in vectors]
    assert answers[0][1] != answers[1][1]
    return raw, messages, answers


@pytest.mark.parametrize(("ranks", "flags"), [(1, []), (6, SPLIT)], ids=["alone", "tp3_sp_pp2"])
def test_greedy_answers_equal_hugging_faces_and_sigterm_stops_all_ranks(
    tmp_path, sidecar, cases, ranks, flags
):
    raw, messages, answers = cases
    command = ["serve", MODEL, "--nla-sidecar", sidecar, "--nla-fp32", *flags]
    with running(tmp_path, *command, ranks=ranks) as server:
        client = server.openai()
        for vector, completion, reply in answers:
            request = {"model": MODEL, "temperature": 0, "max_tokens": 8}
            request["extra_body"] = {"nla": {"vectors": [vector.tolist()]}}
            assert client.completions.create(prompt=raw, **request).choices[0].text == completion
            chunks = client.chat.completions.create(messages=messages, stream=True, **request)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply
        processes = server.processes()
    assert_all_end(processes)
    server.assert_stopped_cleanly()


def test_generate_prints_the_continuation_alone(tmp_path, sidecar, cases):
    raw, _, [(vector, completion, _), _] = cases
    np.save(tmp_path / "vector.npy", vector[None])
    flags = ["--nla-sidecar", sidecar, "--vectors", tmp_path / "vector.npy", "--nla-fp32"]
    greedy = ["--temperature=0", "--max-new-tokens=8"]
    printed = python("-m", "nla_megatron", "generate", MODEL, "--prompt", raw, *flags, *greedy)
    assert printed.stdout == f"{completion}\n"
