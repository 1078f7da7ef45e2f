"""The shapes in which real services fail, refuse and answer, sent by a service on loopback."""

import json
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from nla_megatron.data.sidecar_files import load_sidecar
from nla_megatron.errors import InputError
from tests.commands import run_here
from tests.labelling.service import ASK, completion, describe, error, save_extraction, serving
from tests.labelling.test_label_endpoint import (  # noqa: F401 (fixtures)
    ALL_AV,
    TEXTS,
    _here,
    label,
    labels_in,
    labels_of,
)
from tests.tiny import save_tiny_model
from tests.training.runs import train_each

HALF = "<explanation>the first"


def failing(code, message="Provider returned error"):
    return {"error": {"code": code, "message": message}}


def with_choice(**fields):
    return 200, {"choices": [{"message": {"content": None}} | fields]}


PASSING = {
    "OpenAI's rate limit": error(429, "Rate limit reached", code="rate_limit_exceeded"),
    "OpenAI's overload": error(503, "The engine is currently overloaded"),
    "Anthropic's overload": (529, {"type": "error", "error": {"type": "overloaded_error"}}),
    "Anthropic's pause": completion(HALF, "pause_turn"),
    "Gemini's quota": (429, [{"error": {"code": 429, "status": "RESOURCE_EXHAUSTED"}}]),
    "Gemini's recitation": (200, {"choices": [{"finish_reason": "content_filter: RECITATION"}]}),
    "Gemini's other": completion(None, "OTHER"),
    "OpenRouter's error alone": (200, failing(502)),
    "OpenRouter's error beside a choice": (200, with_choice()[1] | failing(429)),
    "OpenRouter's error in a choice": with_choice(finish_reason="stop", **failing(429)),
    "OpenRouter's error by name": with_choice(finish_reason="error", **failing("server_error")),
    "OpenRouter's reserved credit": error(402, "In-flight budget", retry_after=0),
    "OpenRouter's passing 400": (400, failing(400)),
    "Mistral's error": completion(HALF, "error"),
    "Mistral's capacity": (429, {"object": "error", "message": "Capacity", "code": "3505"}),
    "DeepSeek's shortage": completion(HALF, "insufficient_system_resource"),
    "vLLM's abort": completion(HALF, "abort"),
    "Ollama's loading": completion("", "load"),
    "Ollama's busy": (503, {"error": "server busy"}),
}
FINAL = {
    "OpenAI's long text": ("refused", error(400, "Too long", code="context_length_exceeded")),
    "Anthropic's refusal": ("refused", completion("", "refusal")),
    "Anthropic's full context": ("cut_off", completion(HALF, "model_context_window_exceeded")),
    "Gemini's safety": ("refused", (200, {"choices": [{"finish_reason": "SAFETY"}]})),
    "Gemini's filter": ("refused", completion(None, "content_filter: PROHIBITED_CONTENT")),
    "OpenRouter's moderation": ("refused", (200, failing(403, "Your input was flagged"))),
    "Mistral's full context": ("cut_off", completion(HALF, "model_length")),
    "DeepSeek's filter": ("refused", completion(HALF, "content_filter")),
    "vLLM's long text": ("refused", (400, {"object": "error", "message": "max_tokens: too long"})),
}


@pytest.mark.parametrize("name", PASSING)
@pytest.mark.parametrize("struck", TEXTS[:2])
def test_what_may_pass_is_asked_again_on_the_first_call_and_later(tmp_path, name, struck):
    def respond(text):
        return (
            PASSING[name] if text == struck and service.texts.count(text) == 1 else describe(text)
        )

    save_extraction(tmp_path / "data", TEXTS[:3])
    with serving(respond) as service:
        label(service, ALL_AV)
    assert labels_in(tmp_path / "out") == labels_of(TEXTS[:3])


def test_a_verdict_on_the_text_is_final(tmp_path):
    save_extraction(tmp_path / "data", ["first", *FINAL])
    with serving(lambda text: FINAL[text][1] if text in FINAL else describe(text)) as service:
        label(service, ALL_AV)
        calls = len(service.calls)
        label(service, ALL_AV)
    assert len(service.calls) == calls
    counts = load_sidecar(tmp_path / "out" / "av_sft.parquet").provenance["labels"]["rows"]
    assert counts == Counter(["labelled", *(status for status, _ in FINAL.values())])


SPEND_LIMIT = {"message": "Spend limit", "details": {"error_code": "enforced_spend_limit_reached"}}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, failing(402, "No credits")), "402: 'No credits'. Check the account"),
        ((200, failing(502, "The model is down")), "'The model is down'. Repeat the command"),
        ((429, {"type": "error", "error": SPEND_LIMIT}), "'Spend limit'.*Check the account"),
        ((400, [failing(400, "API key not valid")]), "400: 'API key not valid'"),
    ],
)
def test_a_lasting_failure_ends_the_run_with_the_services_own_message(tmp_path, reply, cause):
    save_extraction(tmp_path / "data", TEXTS)
    with serving(lambda _: reply) as service, pytest.raises(InputError, match=cause):
        label(service, "--max-retries=1")


def test_content_in_parts_gives_its_text_and_not_its_thinking(tmp_path):
    def respond(text):
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": HALF}]}
        pieces = ["<explanation>about ", f"[{text}]</explanation>"]
        return completion([thinking, *({"type": "text", "text": piece} for piece in pieces)])

    save_extraction(tmp_path / "data", TEXTS)
    with serving(respond) as service:
        label(service, ALL_AV)
    assert labels_in(tmp_path / "out") == labels_of(TEXTS)


EXTRA_FORBIDDEN = {"type": "extra_forbidden", "loc": ["body", "max_completion_tokens"]}
REFUSALS = {
    "max_completion_tokens": (422, {"object": "error", "message": {"detail": [EXTRA_FORBIDDEN]}}),
    "max_tokens": error(400, "'max_tokens' is unsupported. Use 'max_completion_tokens'."),
}


@pytest.mark.parametrize(
    ("read", "refused"),
    [
        ("max_tokens", "max_completion_tokens"),
        ("max_completion_tokens", "max_tokens"),
        ("max_tokens", None),
    ],
)
def test_the_limit_reaches_a_service_under_the_name_that_it_reads(tmp_path, read, refused):
    def respond(text):
        body = next(call["body"] for call in service.calls[::-1] if call["text"] == text)
        return REFUSALS[refused] if refused in body else completion(json.dumps(body.get(read)))

    save_extraction(tmp_path / "data", TEXTS)
    with serving(respond) as service:
        label(service, ALL_AV, "--instruction={text}", "--max-new-tokens=77")
    assert set(labels_in(tmp_path / "out").values()) == {"<explanation>\n77\n</explanation>"}
    assert len(service.calls) <= len(TEXTS) + 2


def test_blanks_that_a_store_holds_are_asked_again_and_many_do_not_end_the_run(tmp_path):
    texts = [f"text {number}" for number in range(120)]
    save_extraction(tmp_path / "data", texts)
    with serving() as service:
        label(service, ALL_AV)
    with closing(sqlite3.connect(tmp_path / "out.answers.sqlite")) as database, database:
        database.execute("UPDATE answers SET text = ''")  # with the ending `stop`
    with serving(lambda text: describe(text) if text == texts[-1] else completion(None)) as service:
        label(service, ALL_AV)
    assert sorted(service.texts) == sorted(texts)
    assert labels_in(tmp_path / "out") == labels_of(texts[-1:])


def test_answers_under_another_output_are_pointed_out_before_any_call(tmp_path, capsys):
    save_extraction(tmp_path / "data", TEXTS)
    with serving() as service:
        label(service, ALL_AV)
    with serving(lambda _: error(401, "No")) as service:
        with pytest.raises(InputError, match="401"):
            label(service, ALL_AV, "--output=second")
        store = tmp_path / "out.answers.sqlite"
        said = capsys.readouterr().err
        assert "has 24 of these answers" in said and f"add --answers {store}" in said
        label(service, ALL_AV, "--output=second", f"--answers={store}")
    assert labels_in(tmp_path / "second") == labels_of(TEXTS)


def test_a_label_that_quotes_the_placeholder_or_the_marker_can_be_trained_on(tmp_path):
    data = save_extraction(tmp_path / "data", [f"text {number}" for number in range(16)])
    said = completion("<explanation>\n<c><INJECT></c> and <c>ω</c>\n</explanation>")
    with serving(lambda text: said) as service:
        asking = ["--labeller=big", f"--api-base={service.url}", "--instruction", ASK]
        run_here("label", data, "--output", out := tmp_path / "labelled", *asking)
    model = ["--nla-hf-model", save_tiny_model(tmp_path / "model"), "--micro-batch-size", 2]
    commands = {r: [*model, "--nla-data", out / f"{r}_sft.parquet"] for r in ("av", "ar")}
    av, ar = train_each(1, tmp_path, commands).values()
    assert (av.error, ar.error) == (None, None)
    assert av.logged("lm loss") and ar.logged("mse")
