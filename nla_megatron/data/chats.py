"""Chats as corpora and files hold them: a list of messages, or an object that has one."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nla_megatron.data.messages import Message, as_list, as_tool, messages_in
from nla_megatron.data.textfiles import is_unicode, read_json_rows
from nla_megatron.errors import InputError

CHAT_COLUMNS = ("messages", "conversations", "conversation")


type Chat = list[Message]
"""Messages as a chat template reads them. One from `with_tools` also carries tools."""


class _ChatWithTools(list[Message]):
    tools: list[Any]


def with_tools(messages: Iterable[Message], tools: Sequence[Any]) -> Chat:
    chat = _ChatWithTools(messages)
    chat.tools = list(tools)
    return chat


def tools_of(messages: Any) -> list[Any]:
    """Return the tools that the model was offered in this chat."""
    return messages.tools if isinstance(messages, _ChatWithTools) else []


def is_chat(value: Any) -> bool:
    """Tell a chat from a text, from token ids, and from a list of texts, chats or rows."""
    if isinstance(value, Mapping):
        return True
    first = value[0] if isinstance(value, list | tuple) and value else None
    if not isinstance(first, Mapping) or chat_column(first):
        return False
    return "text" not in first or "role" in first or "from" in first


def chat_column(row: Mapping[str, Any]) -> str | None:
    """Return the row's own name for its messages, if it has any."""
    return next((own for name in CHAT_COLUMNS if (own := spelt(name, row)) in row), None)


def spelt(column: str, row: Mapping[str, Any]) -> str:
    """Return the row's own name for `column`, if just one differs from it in case alone."""
    alike = [] if column in row else [n for n in row if str(n).lower() == column.lower()]
    return alike[0] if len(alike) == 1 else column


def as_chat(stored: Any, column: str | None = None) -> Chat:
    """Check a list of messages, or a row that has one in `column`, beside `tools` and `system`.

    A message's other keys are kept for the template.
    """
    tools: Any
    tools, system = tools_of(stored), None
    if isinstance(stored, Mapping) and (column := column or chat_column(stored)):
        tools, system = (stored.get(spelt(name, stored)) for name in ("tools", "system"))
        stored = as_list(stored[column], column)
    if not isinstance(stored, list | tuple) or not stored:
        raise InputError(f"a chat is a list of messages, not {stored!r:.40}.")
    messages = [message for each in stored for message in messages_in(each)]
    if isinstance(system, str | list) and system and messages[0]["role"] != "system":
        messages[:0] = messages_in({"role": "system", "content": system})
    is_absent = tools is None or isinstance(tools, float)  # pandas makes NaN of a gap
    chat = with_tools(messages, [] if is_absent else list(map(as_tool, as_list(tools, "tools"))))
    if not is_unicode(json.dumps([chat, tools_of(chat)], ensure_ascii=False, default=str)):
        raise InputError("the chat is not valid Unicode. Save it as UTF-8.")
    return chat


def read_chat(path: Path) -> Chat:
    """Read a JSON file of one chat: its messages, or an object that has them."""
    rows = list(read_json_rows(path))
    is_whole = any(isinstance(row, dict) and chat_column(row) for row in rows)
    if is_whole and len(rows) > 1:
        raise InputError(f"{path} holds {len(rows)} chats. Keep one, or give them all to `scan`.")
    try:
        return as_chat(rows[0] if is_whole else rows)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
