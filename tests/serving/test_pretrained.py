"""A pretrained model behind the real server, asked by the stock `openai` client."""

import contextlib

import numpy as np
import pytest
import torch
import transformers

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.prompts.markers import choose_marker
from nla_megatron.prompts.templates import DEFAULT_AV_TEMPLATE, av_prompt
from tests.launch import python
from tests.serving.asking import WAYS, ask
from tests.serving.servers import assert_all_end, running
from tests.verbalizers import Reference, chat

pytestmark = pytest.mark.pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPLIT = [
    "--tensor-model-parallel-size=3",
    "--sequence-parallel",
    "--pipeline-model-parallel-size=2",
]
DAYS = "Monday, Tuesday, Wednesday,"
OWLS = "🦉🦉🦉"


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    char, marker = choose_marker(tokenizer, DEFAULT_AV_TEMPLATE)
    fields = {"marker": marker, "injection_char": char, "av_template": DEFAULT_AV_TEMPLATE}
    path = tmp_path_factory.mktemp("sidecar") / "nla_meta.yaml"
    save_sidecar(Sidecar(kind="model", d_model=576, injection_scale=3.0, **fields), path)
    return path


@pytest.fixture(scope="module")
def reference(sidecar):
    return Reference(MODEL, sidecar)


def serving(folder, sidecar, ranks=1):
    command = ["serve", MODEL, "--nla-sidecar", sidecar, "--nla-fp32"]
    return running(folder, *command, *(SPLIT if ranks > 1 else ()), ranks=ranks, cold=False)


@pytest.fixture(scope="module")
def server(sidecar, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), sidecar) as server:
        yield server


@pytest.fixture(scope="module")
def cases(reference):
    """The embeddings of two words serve as vectors: the model was never trained to read others."""
    table = reference.model.get_input_embeddings().weight.detach().numpy()
    vectors = [table[reference.tokenizer.encode(word)[0]] for word in (" Paris", " banana")]
    raw, messages = "The word <concept><INJECT></concept> means", chat(av_prompt(reference.sidecar))
    answers = [(v, reference.text(raw, [v]), reference.text(messages, [v])) for v in vectors]
    assert answers[0][1] != answers[1][1]
    return raw, messages, answers


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "text"),
    [(["Friday"], " Thursday, "), ("day, Fr", " Thurs"), (["Saturday", "y, F"], " Thursda")],
)
def test_a_stop_string_is_text_wherever_tokens_divide(server, stream, stop, text):
    [answer] = ask(server, "completions", stream, DAYS, stop=stop, max_tokens=50).answers
    assert (answer.text, answer.finish_reason) == (text, "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_stops_inside_a_token(server, reference, stream):
    whole = reference.text(chat(DAYS))
    stop = whole.split()[2][1:]
    [answer] = ask(server, "chat", stream, DAYS, stop=[stop], max_tokens=50).answers
    assert (answer.text, answer.finish_reason) == (whole.partition(stop)[0], "stop")


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_six_tokens_have_six_log_probs_in_step(server, reference, route, stream):
    tokens, log_probs = reference.answer(chat(DAYS) if route == "chat" else DAYS, new=6)
    [answer] = ask(server, route, stream, DAYS, logprobs=1, max_tokens=6).answers
    assert answer.tokens == [reference.tokenizer.decode(token) for token in tokens]
    assert answer.log_probs == pytest.approx(log_probs, abs=1e-3)
    assert answer.tops == [[pair] for pair in zip(answer.tokens, answer.log_probs, strict=True)]


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_the_bytes_of_owls_join_and_no_top_entry_is_lost(server, reference, route, stream):
    prompt = chat(*[OWLS] * 5) if route == "chat" else f"{OWLS}\n" * 3
    [answer] = ask(server, route, stream, prompt, logprobs=20, max_tokens=9).answers
    assert answer.text == b"".join(answer.bytes).decode() == OWLS
    with torch.no_grad():
        logits = reference.model(torch.tensor([reference.ids(prompt) + answer.ids])).logits
    wanted = logits[0, -10:-1].log_softmax(-1).topk(20).values.tolist()
    for top, values in zip(answer.tops, wanted, strict=True):
        assert list(dict(top).values()) == pytest.approx(values, abs=1e-3)


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_a_bias_bans_a_token(server, reference, route, stream):
    prompt = chat(DAYS) if route == "chat" else DAYS
    [first], _ = reference.answer(prompt, new=1)
    assert route == "chat" or first == 14963
    [answer] = ask(server, route, stream, DAYS, logit_bias={first: -100}, max_tokens=1).answers
    assert answer.ids != [first]


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_whose_history_was_changed_is_read_anew(server, stream):
    create = server.openai().chat.completions.create
    reply = create(messages=chat("My name is Ann."), model=MODEL, temperature=0, max_tokens=2)
    question = {"role": "user", "content": "What is my name?"}
    messages = [*chat("My name is Ben."), reply.choices[0].message.to_dict(), question]
    [answer] = ask(server, "chat", stream, messages).answers
    assert ("Ben" in answer.text, "Ann" in answer.text) == (True, False)


@pytest.mark.parametrize("stream", [False, True])
def test_three_prompts_of_five_tokens_count_fifteen(server, stream):
    reply = ask(server, "completions", stream, [[100, 101, 102, 103, 104]] * 3, max_tokens=1)
    assert (reply.usage["prompt_tokens"], reply.model) == (15, MODEL)


def test_the_model_is_listed_by_its_name_on_the_hub(server):
    models = server.openai().models
    assert [model.id for model in models.list()] == [models.retrieve(MODEL).id] == [MODEL]


@pytest.mark.parametrize("ranks", [1, 6], ids=["alone", "tp3_sp_pp2"])
def test_greedy_answers_equal_hugging_faces_and_sigterm_stops_all_ranks(
    request, tmp_path, sidecar, cases, ranks
):
    raw, messages, answers = cases
    shared = ranks == 1 and contextlib.closing(request.getfixturevalue("server"))
    with shared or serving(tmp_path, sidecar, ranks) as server:
        client = server.openai()
        for vector, completion, reply in answers:
            fields = {"model": MODEL, "temperature": 0, "max_tokens": 8}
            fields["extra_body"] = {"nla": {"vectors": [vector.tolist()]}}
            assert client.completions.create(prompt=raw, **fields).choices[0].text == completion
            chunks = client.chat.completions.create(messages=messages, stream=True, **fields)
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
