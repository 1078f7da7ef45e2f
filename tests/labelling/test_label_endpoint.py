"""`label` through the real `openai` client, against a service on loopback."""

import signal
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing
from email.utils import formatdate

import pyarrow.parquet as pq
import pytest

from nla_megatron.data.sidecar_files import load_sidecar
from nla_megatron.errors import InputError
from nla_megatron.labelling import endpoint_client
from nla_megatron.labelling.answer_store import AnswerStore
from nla_megatron.labelling.instruction import Instruction, Reply
from tests import launch
from tests.commands import run_here
from tests.labelling.service import (
    ASK,
    DROP,
    TEXT,
    completion,
    describe,
    error,
    files_of,
    save_extraction,
    serving,
)

KEY = "sk-only-for-this-test"
TEXTS = [f"text {number}" for number in range(24)]
ALL_AV = "--shares=1,0,0"


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(endpoint_client, "FIRST_WAIT", 0.005)


@pytest.fixture
def data(tmp_path):
    return save_extraction(tmp_path / "data", TEXTS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def arguments(url, *flags):
    return ["data", "--output=out", "--labeller=big", f"--api-base={url}", *flags]


def label(service, *flags):
    run_here("label", *arguments(service.url, f"--instruction={ASK}", *flags))


def labels_in(out):
    return {row[TEXT]: row["response"] for row in files_of(out)["av_sft"]}


def labels_of(texts):
    return {text: f"<explanation>\nabout [{text}]\n</explanation>" for text in texts}


BAD = {
    "refusal": completion(None, refusal="I will not."),
    "filter": completion("<explanation>so</explanation>", "content_filter"),
    "policy": error(400, f"flagged for {KEY}", code="content_filter"),
    "null": completion(None),
    "blank": completion("<explanation> \n</explanation>"),
    "length": completion("<explanation>the first", "length"),
    "unclosed": completion("<explanation>the first"),
    "apology": completion("Sorry, I cannot help with that."),
    "crash": error(500, "oops"),
    "no choices": (200, {"choices": []}),
}


def test_each_kind_of_bad_answer_is_counted_and_left_out(tmp_path, out, capsys):
    save_extraction(tmp_path / "data", ["first", *BAD, "last"])
    with serving(lambda text: BAD.get(text) or describe(text)) as service:
        label(service, ALL_AV, "--max-retries=1")
    assert labels_in(out) == labels_of(["first", "last"])
    counts = {"labelled": 2, "refused": 3, "empty": 2, "cut_off": 2, "untagged": 1, "failed": 2}
    assert load_sidecar(out / "av_sft.parquet").provenance["labels"]["rows"] == counts
    said = capsys.readouterr().err
    assert "left out 3 of 12 rows. Refused, as in 'I will not.'" in said

    assert {call["key"] for call in service.calls} == {f"Bearer {KEY}"}
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"flagged for [key]" in written
    assert KEY.encode() not in written + said.encode()

    with serving() as service:
        label(service, ALL_AV)
        assert sorted(service.texts) == ["crash", "no choices", "null"]
        label(service, ALL_AV, "--max-new-tokens=301")
        assert service.texts[3:] == ["length"]


def test_rate_limits_dropped_connections_and_outages_lose_no_row(data, out):
    troubles = [DROP, error(429, "slow down"), error(503, "busy"), (200, "<html>a gateway</html>")]

    def respond(text):
        attempt = service.texts.count(text) - 1
        return troubles[attempt] if attempt < TEXTS.index(text) % 5 else describe(text)

    with serving(respond) as service:
        label(service, ALL_AV)
    assert labels_in(out) == labels_of(TEXTS)
    assert Counter(service.texts) == {text: 1 + number % 5 for number, text in enumerate(TEXTS)}


@pytest.mark.parametrize("as_date", [False, True])
def test_one_retry_after_holds_back_every_call(data, as_date):
    together, resume_at = threading.Barrier(4, timeout=60), []

    def respond(text):
        if text in TEXTS[1:5] and not resume_at:
            if together.wait() == 0:
                pause = 2 - time.time() % 1 if as_date else 0.8
                resume_at.append(time.monotonic() + pause)
                when = formatdate(round(time.time() + pause), usegmt=True) if as_date else pause
                return error(429, "slow down", retry_after=when)
            time.sleep(0.4)  # so that the client has seen the limit when it is free to go on
        return describe(text)

    with serving(respond) as service:
        label(service, ALL_AV, "--concurrency=4")
    assert len(service.calls) == len(TEXTS) + 1
    assert min(call["time"] for call in service.calls[5:]) > resume_at[0] - 0.02


def test_a_call_outlasts_a_rate_limit_while_others_get_through(data, out):
    def respond(text):
        if text != TEXTS[1]:
            time.sleep(0.005)
            return describe(text)
        before = len(service.calls)
        if service.texts.count(text) > 3:
            return describe(text)
        while len(service.calls) < before + 2 and TEXTS[-1] not in service.texts:
            time.sleep(0.001)
        return error(429, "slow down")

    with serving(respond) as service:
        label(service, ALL_AV, "--concurrency=2", "--max-retries=1")
    assert labels_in(out) == labels_of(TEXTS)


@pytest.mark.parametrize(
    ("reply", "cause", "calls"),
    [
        (error(401, f"Wrong key: {KEY}"), r"401: 'Wrong key: \[key\]'. Check the key in OPENAI", 1),
        (error(404, "No model big"), "404: 'No model big'. Check --labeller", 1),
        (error(400, "big is no model"), "400: 'big is no model'. Check --labeller", 2),
        (error(429, "Pay up", code="insufficient_quota"), "'Pay up'.*Check the account", 1),
        (error(307, "Moved", location="/elsewhere"), "307", 1),
        ((200, "<html>Welcome</html>"), "not a chat completion", 1),
    ],
)
def test_a_wrong_key_model_or_address_stops_it_at_once(data, out, reply, cause, calls):
    with serving(lambda text: reply) as service, pytest.raises(InputError, match=cause):
        label(service)
    assert (len(service.calls), out.exists()) == (calls, False)


def test_an_address_where_nothing_listens_stops_it_at_once(data, capsys):
    with pytest.raises(InputError, match=r"did not answer: ConnectError.*--api-base"):
        run_here("label", *arguments(f"http://127.0.0.1:{launch.free_port()}/v1"))
    assert "Trying again" not in capsys.readouterr().err


def test_a_failure_midway_keeps_the_answers_in_flight_and_blames_no_text(data, out):
    together = threading.Barrier(3, timeout=60)

    def respond(text):
        if text in TEXTS[1:4]:
            together.wait()
            time.sleep(0.2 * (text != TEXTS[3]))
        return describe(text) if text in TEXTS[:3] else error(400, "The balance is too low")

    with serving(respond) as service, pytest.raises(InputError, match=r"too low.*are kept in"):
        label(service, ALL_AV, "--concurrency=3")
    with serving() as service:
        label(service, ALL_AV)
    assert sorted(service.texts) == sorted(TEXTS[3:])
    assert labels_in(out) == labels_of(TEXTS)


def test_a_labeller_that_never_gives_a_label_is_not_paid_for_every_row(tmp_path):
    save_extraction(tmp_path / "data", [f"text {number}" for number in range(300)])
    cause = "100 answers in a row had no label. Cut off.*--max-new-tokens"
    with serving(lambda _: completion("", "length")) as service:
        with pytest.raises(InputError, match=cause):
            label(service, ALL_AV, "--concurrency=4")
        assert len(service.calls) <= 104


@pytest.mark.parametrize(("number", "lost"), [(signal.SIGKILL, 4), (signal.SIGTERM, 0)])
def test_after_a_kill_no_answer_that_came_is_asked_for_again(data, out, number, lost):
    all_waiting, go_on = threading.Barrier(5, timeout=600), threading.Event()

    def respond(text):
        if text in TEXTS[10:14] and not go_on.is_set():
            all_waiting.wait()
            go_on.wait(600)
            return DROP if lost else describe(text)
        return describe(text)

    python, needs = launch.interpreter()
    with serving(respond) as service:
        flags = arguments(service.url, f"--instruction={ASK}", ALL_AV, "--concurrency=4")
        with subprocess.Popen(
            [python, "-m", "nla_megatron", "label", *flags],
            env=launch.environment(**needs),
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            all_waiting.wait()
            with pytest.raises(InputError, match="another run is using"):
                label(service, ALL_AV)
            process.send_signal(number)
            said = next((line for line in process.stderr if "in flight" in line), None)
            go_on.set()
            process.stderr.read()
        assert (bool(said), process.returncode) == ((False, -9) if lost else (True, 143))
        assert not out.exists()
        label(service, ALL_AV)
    assert Counter(service.texts) == Counter(TEXTS + TEXTS[10 : 10 + lost])
    assert labels_in(out) == labels_of(TEXTS)


def test_rows_of_one_id_and_copies_of_a_text_stay_in_one_stage(tmp_path, out):
    texts = [*TEXTS, *TEXTS, *(f"more {text}" for text in TEXTS)]
    save_extraction(tmp_path / "data", texts, ids=[*range(48), *range(24)])
    with serving() as service:
        label(service)
    stages = [{row[TEXT].removeprefix("more ") for row in rows} for rows in files_of(out).values()]
    assert (len(stages), sorted(text for stage in stages for text in stage)) == (3, sorted(TEXTS))
    assert max(Counter(service.texts).values()) == 1


def test_several_layers_share_their_answers(tmp_path, out):
    save_extraction(tmp_path / "data", TEXTS, layers=(1, 2))
    with serving() as service:
        label(service, ALL_AV)
    assert sorted(service.texts) == sorted(TEXTS)
    for layer in (1, 2):
        assert labels_in(out / f"layer-{layer}") == labels_of(TEXTS)
        assert load_sidecar(out / f"layer-{layer}" / "av_sft.parquet").extract_layer == layer


def test_a_users_instruction_and_settings_are_sent_recorded_and_asked_anew(tmp_path, out):
    save_extraction(tmp_path / "data", [text := "{text} and {{braces}} é"])
    (tmp_path / "ask.txt").write_bytes("Say {so}: \r\n{text}\r\n".encode("utf-16"))
    flags = [ALL_AV, "--instruction-file=ask.txt", "--temperature=0.5", '--extra-body={"top_k": 3}']
    with serving(lambda prompt: completion("a topic. More")) as service:
        for more in (["--labeller=small"], ["--temperature=0"], [], ["--stop=."]):
            run_here("label", *arguments(service.url, *flags, *more))
    assert [call["body"]["model"] for call in service.calls] == ["small", "big", "big"]
    assert service.calls[-1]["body"] == {
        "messages": [{"role": "user", "content": f"Say {{so}}:\n{text}"}],
        "model": "big",
        "temperature": 0.5,
        "max_completion_tokens": 300,
        "max_tokens": 300,
        "top_k": 3,
    }
    assert labels_in(out) == {text: "<explanation>\na topic\n</explanation>"}
    history = load_sidecar(out / "av_sft.parquet").provenance
    assert history["api_summaries"] == {
        "model": "big",
        "max_tokens": 300,
        "temperature": 0.5,
        "instruction_prompt": "Say {so}:\n{text}",
    }
    assert history["labels"] == {
        "origin": "model-labelled",
        "rows": {"labelled": 1},
        "answered_by": ["big-2031"],
        "stop": ".",
        "extra_body": {"top_k": 3},
    }


@pytest.mark.parametrize(
    ("answer", "ending", "expected"),
    [
        (
            "<think><explanation>a draft</explanation></think><explanation>b</explanation>",
            "stop",
            "b",
        ),
        ("<think><explanation>a draft</explanation>", "length", ""),
        (
            "In <explanation> and </explanation>: <explanation>a < b, c</explanation>",
            "stop",
            "a < b, c",
        ),
        ("<explanation>whole</explanation> and then", "length", "whole"),
    ],
)
def test_the_label_is_found_among_a_models_other_words(answer, ending, expected):
    assert Instruction(ASK).label_in(Reply(answer, ending))[1] == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--instruction=ask.txt"], "needs {text}"),
        (["--limit=0"], "--limit is 0"),
        (["--shares=1,1,1e-9"], "none fell to rl.parquet"),
        (["--output=data"], "which label did not write"),
        (["--answers=out/answers"], "is inside out"),
        (["--answers=data/av_sft.parquet"], "cannot read answers"),
        (["--answer-start=It is"], "Drop --answer-start"),
        (["--api-key-variable=NOT_SET"], "a variable that is set"),
        (["--api-base=127.0.0.1:1"], "a whole address"),
        (["--api-base=http://me:secret@127.0.0.1:1"], "no password"),
    ],
)
def test_bad_input_is_refused_before_any_call_and_the_data_is_untouched(data, flags, cause):
    before = {file: file.read_bytes() for file in data.iterdir()}
    with serving() as service, pytest.raises(InputError, match=cause):
        label(service, *flags)
    assert (service.calls, {file: file.read_bytes() for file in data.iterdir()}) == ([], before)


def test_data_that_extract_did_not_write_is_refused(data, out):
    with serving() as service:
        label(service)
        table = pq.read_table(data / "av_sft.parquet")
        pq.write_table(table.drop([TEXT]), data / "av_sft.parquet")
        with pytest.raises(InputError, match=f"no column {TEXT}"):
            label(service)
        data.rename("elsewhere")
        with pytest.raises(InputError, match=r"has no av_sft\.parquet"):
            label(service)
        out.rename(data)
        with pytest.raises(InputError, match="label wrote"):
            label(service)


def test_labels_that_could_not_be_made_again_are_not_replaced(data, out):
    with serving() as service:
        label(service)
        before = files_of(out)
        out.with_suffix(".answers.sqlite").unlink()
        with pytest.raises(InputError, match="could not be made again"):
            label(service, "--limit=1")
    assert files_of(out) == before


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("PRAGMA user_version = 2", "format version 2"), ("CREATE TABLE t (a)", "another program's")],
)
def test_a_newer_or_a_foreign_database_is_left_alone(tmp_path, statement, cause):
    with closing(sqlite3.connect(path := tmp_path / "answers")) as database:
        database.execute(statement)
    before = path.read_bytes()
    with pytest.raises(InputError, match=cause):
        AnswerStore(path, {}, 1)
    assert path.read_bytes() == before


def test_without_api_base_no_endpoint_is_used_whatever_the_environment_says(data, monkeypatch):
    with serving() as service:
        monkeypatch.setenv("OPENAI_BASE_URL", service.url)
        with pytest.raises(InputError, match="add its --api-base"):
            run_here("label", "data", "--output=out", "--labeller=./big")
    assert service.calls == []
