"""A chat gives the ids of `apply_chat_template`, whoever stored it and whatever holds it."""

import csv
import json
from unittest import mock

import datasets
import pytest

from nla_megatron.data.chats import as_chat, read_chat
from nla_megatron.data.documents import read_documents
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.extraction.picking import Picking
from nla_megatron.prompts.markers import encode_prompt
from nla_megatron.prompts.turns import answer_starts, message_spans, unwritten
from nla_megatron.roles.extractor import tokens_to_read
from nla_megatron.weights.model_source import open_model
from tests.chat_models import AGENT_CHAT, AGENT_TEMPLATE, CALL, FUNCTION, SCHEMA, TOOLS
from tests.tiny import save_tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TOKENIZER.chat_template = AGENT_TEMPLATE
IDS = TOKENIZER.apply_chat_template(AGENT_CHAT, tools=TOOLS)["input_ids"]
ARGUMENTS = CALL["function"]["arguments"]


def text(words):
    return [{"type": "text", "text": words}]


OPENAI = {
    "tools": TOOLS,
    "messages": [
        {"role": "system", "content": text("Be brief.")},
        {"role": "user", "content": text("Rain?")},
        {
            "role": "assistant",
            "content": None,
            "reasoning": "Hm.",
            "tool_calls": [CALL | {"function": {"name": "sky", "arguments": '{"city":"Oslo"}'}}],
        },
        {"role": "tool", "content": text("wet"), "tool_call_id": "1"},
        {"role": "assistant", "content": text("Yes.")},
    ],
}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
USE = {"type": "tool_use", "id": "1", "name": "sky", "input": ARGUMENTS}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": text("wet")}
ANTHROPIC = {
    "system": "Be brief.",
    "tools": [{"name": "sky", "description": "Looks up", "input_schema": SCHEMA}],
    "messages": [
        {"role": "user", "content": text("Rain?")},
        {"role": "assistant", "content": [THINKING, USE]},
        {"role": "user", "content": [RESULT]},
        {"role": "assistant", "content": text("Yes.")},
    ],
}
INSPECT = {
    "tools": [FUNCTION],
    "messages": [
        *OPENAI["messages"][:2],
        {
            "role": "assistant",
            "content": [{"type": "reasoning", "reasoning": "Hm.", "redacted": False}],
            "tool_calls": [{"id": "1", "function": "sky", "arguments": ARGUMENTS}],
        },
        *OPENAI["messages"][3:],
    ],
}
SHARE_GPT = {
    "system": "Be brief.",
    "tools": json.dumps([FUNCTION]),
    "conversations": [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": json.dumps(CALL["function"]), "reasoning": "Hm."},
        {"from": "observation", "value": "wet"},
        {"from": "gpt", "value": "Yes."},
    ],
}
STORED = {
    "hugging face": {"messages": AGENT_CHAT, "tools": TOOLS},
    "openai": OPENAI,
    "anthropic": ANTHROPIC,
    "inspect": INSPECT,
    "sharegpt": SHARE_GPT,
}


def save(path, rows):
    if path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerow(map(str.capitalize, rows[0]))
            for row in rows:
                cells = (v if isinstance(v, str) else json.dumps(v) for v in row.values())
                csv.writer(file).writerow(cells)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def pick(document, tokenizer=TOKENIZER, roles=None):
    sizes = {"positions_per_document": 999, "min_context": 1, "max_context": 999, "label_tokens": 1}
    plain = {"whole_words": False, "nearest_first": False, "held_out": 0, "id_column": None}
    tokens, labels = Picking(**sizes, **plain, seed=0, roles=roles).pick(tokenizer, document)
    return tokens.ids, "".join(labels.values())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("agent"))
    TOKENIZER.save_pretrained(folder)
    return open_model(folder)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
@pytest.mark.parametrize("form", STORED)
def test_a_corpus_gives_the_templates_ids_with_the_tools(tmp_path, form, suffix):
    [document] = read_documents(save(tmp_path / f"a{suffix}", [STORED[form]]))
    assert pick(document)[0] == IDS != TOKENIZER.apply_chat_template(AGENT_CHAT)["input_ids"]


@pytest.mark.parametrize("form", STORED)
def test_so_do_a_file_of_one_chat_an_extractor_and_a_verbalizers_prompt(tmp_path, source, form):
    (path := tmp_path / "chat.json").write_text(json.dumps(STORED[form], indent=1))
    for chat in (read_chat(path), STORED[form]):
        assert tokens_to_read(source, chat).ids == IDS
        assert encode_prompt(TOKENIZER, chat, Sidecar())[: len(IDS)] == IDS


def test_a_table_does_not_give_one_tool_the_parameters_of_another(tmp_path):
    other = FUNCTION | {"parameters": {"type": "object", "properties": {"day": {"type": "int"}}}}
    rows = [STORED["hugging face"], OPENAI | {"messages": AGENT_CHAT}]
    rows[1]["tools"] = [{"type": "function", "function": other}]
    found = [pick(document)[0] for document in read_documents(save(tmp_path / "a.parquet", rows))]
    wanted = [TOKENIZER.apply_chat_template(AGENT_CHAT, tools=row["tools"]) for row in rows]
    assert found == [each["input_ids"] for each in wanted]


def test_an_inspect_log_is_a_corpus_of_its_samples(tmp_path):
    log = {"eval": {}, "samples": [INSPECT | {"id": n, "metadata": {"arm": n}} for n in (7, 8)]}
    (path := tmp_path / "log.json").write_text(json.dumps(log, indent=2))
    documents = list(read_documents(path, id_column="id", keep=["metadata.arm"]))
    assert [(d.id, d.kept, pick(d)[0]) for d in documents] == [
        (str(n), {"metadata.arm": n}, IDS) for n in (7, 8)
    ]


@pytest.mark.parametrize("column", ["Messages", "Transcript"])
def test_a_named_csv_column_of_json_is_a_chat_and_not_prose(tmp_path, column):
    path = save(tmp_path / "a.csv", [{column: AGENT_CHAT, "tools": TOOLS}])
    assert [pick(d)[0] for d in read_documents(path, text_column=column)] == [IDS]


@pytest.mark.parametrize("kind", ["image_url", "image", "input_audio", "redacted_thinking"])
def test_a_block_that_is_not_text_is_refused_by_name(jsonl, kind):
    path = jsonl([{"messages": [{"role": "user", "content": [*text("See"), {"type": kind}]}]}])
    with pytest.raises(InputError, match=f"row 0: messages: .* block of type '{kind}'"):
        list(read_documents(path))


def test_an_assistants_words_include_its_reasoning_and_its_tool_calls(jsonl):
    [document] = read_documents(jsonl([ANTHROPIC]))
    assert pick(document, roles=("assistant",))[1] == 'Hm.sky{"city":"OsloYes.'
    assert pick(document, roles=("tool",))[1] == "wet"


@pytest.mark.parametrize(
    ("content", "renderings", "words"),
    [
        ("m.content", 2, " <think>Oh</think> Yes. "),
        ("m.content | trim", 4, "<think>Oh</think> Yes."),
        ("m.content.split('</think>')[-1]", None, " Yes. "),
    ],
)
def test_parts_are_found_under_any_template_and_as_a_rule_in_few_renderings(
    content, renderings, words
):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = AGENT_TEMPLATE.replace("m.content", content)
    last = {"role": "assistant", "content": " <think>Oh</think> Yes. "}
    chat = as_chat([*AGENT_CHAT[1:4], last] * 5)
    whole = tokenizer.apply_chat_template(chat, tokenize=False)
    with mock.patch.object(
        tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template
    ) as spy:
        spans = [span.characters for span in message_spans(tokenizer, chat, whole)]
    parts = ["Rain?", "Hm.", 'sky {"city": "Oslo', "wet", words]
    assert [whole[span.start : span.stop] for span in spans] == parts * 5
    assert renderings in (None, spy.call_count)


def test_what_a_template_leaves_out_is_named(jsonl, source, tmp_path, capsys):
    [document] = read_documents(jsonl([OPENAI]))
    assert unwritten(TOKENIZER, document.chat) == []
    assert unwritten(tiny_tokenizer(), document.chat) == ["reasoning", "tool calls", "tools"]
    tokens_to_read(open_model(save_tiny_model(tmp_path / "plain")), OPENAI)
    assert "warning: the chat has tool calls" in capsys.readouterr().err


def test_an_answer_starts_after_its_header_even_if_old_turns_lose_their_reasoning(jsonl):
    [document] = read_documents(jsonl([OPENAI | {"messages": AGENT_CHAT + AGENT_CHAT[1:]}]))
    tokenizer = tiny_tokenizer()
    forgetful = "m.reasoning_content and loop.revindex < 4 %}"
    for template in (AGENT_TEMPLATE, AGENT_TEMPLATE.replace("m.reasoning_content %}", forgetful)):
        tokenizer.chat_template = template
        whole = tokenizer.apply_chat_template(document.chat, tools=TOOLS, tokenize=False)
        starts = list(answer_starts(tokenizer, document.chat, whole))
        assert [whole[:start].endswith("<s>assistant\n") for start in starts] == [True] * 4
        assert len(set(starts)) == 4


def test_blank_and_bad_rows_are_reported_and_the_rest_is_read(tmp_path):
    lines = [b'{"text": "A"}', b'{"text": ', b'{"text": " "}', b'{"text": "\xff"}', b'"B"']
    (path := tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    blank, bad = [], []
    documents = read_documents(path, on_blank=blank.append, on_bad=bad.append)
    assert [(d.id, d.text) for d in documents] == [("a.jsonl:0", "A"), ("a.jsonl:4", "B")]
    assert blank == ["a.jsonl:2"]
    assert ["line 2" in str(bad[0]), "line 4: not UTF-8" in str(bad[1])] == [True, True]
