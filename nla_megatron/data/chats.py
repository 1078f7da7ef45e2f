"""Chats as corpora and files hold them: lists of messages, each with a role and text."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nla_megatron.data.textfiles import is_unicode, read_json_rows
from nla_megatron.errors import InputError

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGES = "messages"

type Chat = list[dict[str, Any]]


def as_chat(messages: Any) -> Chat:
    """Check a list of messages. Other keys, such as `tool_calls`, are kept for the template."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"a chat is a list of messages, not {messages!r:.40}.")
    chat = [_as_message(message) for message in messages]
    if not is_unicode(json.dumps(chat, ensure_ascii=False, default=str)):
        raise InputError("the chat is not valid Unicode. Save it as UTF-8.")
    return chat


def read_chat(path: Path) -> Chat:
    """Read a JSON file of one chat: its messages, or an object that has them as `messages`."""
    rows = list(read_json_rows(path))
    chats = [row[MESSAGES] for row in rows if isinstance(row, dict) and MESSAGES in row]
    if chats and len(rows) > 1:
        raise InputError(f"{path} holds {len(rows)} chats. Keep one.")
    try:
        return as_chat(chats[0] if chats else rows)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def checked_role(role: Any) -> str:
    # Most chat templates print any role as it is, so a slip would change the prompt unseen.
    if (name := str(role).strip().lower()) not in ROLES:
        raise InputError(f"the role {role!r} is not one of {', '.join(ROLES)}.")
    return name


def _as_message(message: Any) -> dict[str, Any]:
    # A table gives every message every key, and templates take a null for a value.
    given = message.items() if isinstance(message, Mapping) else ()
    kept = {key: value for key, value in given if value is not None}
    if kept.get("tool_calls"):
        kept.setdefault("content", "")
    if not isinstance(kept.get("content"), str):
        raise InputError(
            "a chat is a list of messages, each with a `role` and text in `content`. It holds "
            f"{message!r:.80}."
        )
    return kept | {"role": checked_role(kept.get("role"))}
