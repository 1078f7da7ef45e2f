"""Messages and tools as OpenAI, Anthropic, Inspect and ShareGPT store them, in the form that
Hugging Face's chat templates read."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from nla_megatron.errors import InputError

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING = ("reasoning_content", "reasoning", "thinking")
"""Most templates read the first of these keys."""

type Message = dict[str, Any]

_ROLE_NAMES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}
_TEXT_BLOCKS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def checked_role(role: Any) -> str:
    # Most chat templates print any role as it is, so a slip would change the prompt unseen.
    name = str(role).strip().lower()
    if (name := _ROLE_NAMES.get(name, name)) not in ROLES:
        raise InputError(f"the role {role!r} is not one of {', '.join(ROLES)}.")
    return name


def messages_in(stored: Any) -> list[Message]:
    """Return one stored message, after the results of tools that it holds as blocks."""
    # A table gives every message every key, and templates take a null for a value.
    message = _present(stored)
    if "from" in message and "role" not in message:
        message = _from_share_gpt(message)
    if "function_call" in message:
        message["tool_calls"] = [message.pop("function_call")]
    if calls := as_list(message.pop("tool_calls", []), "tool_calls"):
        message["tool_calls"] = list(map(_as_call, calls))
    for key in REASONING:
        if isinstance(message.get(key), str):
            message.setdefault(REASONING[0], message[key])
    if calls or message.keys() & {REASONING[0], "refusal"}:
        message.setdefault("content", message.get("refusal", ""))
    if not isinstance(message.get("content"), str | list):
        raise InputError(
            "a chat is a list of messages, each with a `role` and text in `content`. It holds "
            f"{stored!r:.80}."
        )
    message["role"] = checked_role(message.get("role"))
    return [message] if isinstance(message["content"], str) else _without_blocks(message)


def as_tool(stored: Any) -> dict[str, Any]:
    """Return a tool's description, which is OpenAI's `{"type": "function", "function": ...}`."""
    tool = _present(stored)
    if "function" in tool:
        return tool
    if "name" not in tool:
        raise InputError(f"a tool is an object with a `name` or a `function`, not {stored!r:.60}.")
    function = {"parameters" if key == "input_schema" else key: tool[key] for key in tool}
    known = [key for key in function if key not in ("type", "cache_control")]
    return {"type": "function", "function": {key: function[key] for key in known}}


def as_list(value: Any, name: str) -> list[Any]:
    """Return a list, which a table may hold as JSON in a cell of text."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else []
        except ValueError as error:
            raise InputError(f"`{name}` is text, but not JSON: {error}.") from None
    if not isinstance(value, list | tuple):
        raise InputError(f"`{name}` must be a list, not {value!r:.40}.")
    return list(value)


def _present(stored: Any) -> dict[str, Any]:
    given = stored.items() if isinstance(stored, Mapping) else ()
    return {key: value for key, value in given if value is not None}


def _from_share_gpt(message: Message) -> Message:
    role, value = message.pop("from"), message.pop("value", None)
    if role != "function_call":
        return {"role": role, "content": value} | message
    calls = _parsed(value)
    calls = calls if isinstance(calls, list) else [calls]
    return {"role": "assistant", "tool_calls": calls} | message


def _as_call(stored: Any) -> dict[str, Any]:
    call = _present(stored)
    if isinstance(call.get("function"), Mapping):
        function = _present(call["function"])
    else:
        function = {"name": call.get("function", call.get("name"))}
        function["arguments"] = call.get("arguments", call.get("input", {}))
        call = {"id": call["id"], "type": "function"} if "id" in call else {"type": "function"}
    if not isinstance(function.get("name"), str):
        raise InputError(f"a tool call must name its function. It holds {stored!r:.80}.")
    # OpenAI's API sends the arguments as text, which a template would quote a second time.
    arguments = _parsed(function.get("arguments", {}))
    return call | {"function": function | {"arguments": arguments}}


def _parsed(value: Any) -> Any:
    """A model may well write a call that is not JSON, and that stays as it was written."""
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def _without_blocks(message: Message) -> list[Message]:
    texts, thoughts, calls, results = list[str](), list[str](), [], []
    for stored in message["content"]:
        block = {"text": stored} if isinstance(stored, str) else _present(stored)
        kind = str(block.get("type", "text")).strip().lower()
        if kind == "tool_use":
            calls.append(_as_call(block))
        elif kind == "tool_result":
            result = {"role": "tool", "tool_call_id": block.get("tool_use_id")}
            results += messages_in(result | {"content": block.get("content", "")})
        elif isinstance(text := block.get(_TEXT_BLOCKS.get(kind, "")), str):
            texts.append(text)
        elif kind in REASONING and isinstance(block.get(kind), str) and not block.get("redacted"):
            thoughts.append(block[kind])
        else:
            raise InputError(
                f"a message has a block of type {kind!r} with no text to read: {stored!r:.60}. "
                "Only text, reasoning, tool calls and their results can be read."
            )
    if results and not (texts or thoughts or calls):
        return results
    message["content"] = "\n".join(texts)
    if thoughts:
        message[REASONING[0]] = "\n".join(thoughts)
    if calls:  # some logs hold each call twice: as a block, and beside the blocks
        message.setdefault("tool_calls", calls)
    return [*results, message]
