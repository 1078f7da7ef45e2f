"""Which characters of a rendered chat each message wrote, under any template."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from nla_megatron.data.chats import Chat, tools_of, with_tools
from nla_megatron.data.messages import REASONING, Message
from nla_megatron.prompts.tokenizing import Tokenizer, render_chat

_STAND_IN = "\U0010fffd"


class Span(NamedTuple):
    message: int
    role: str
    characters: range


def message_spans(tokenizer: Tokenizer, chat: Chat, text: str) -> Iterator[Span]:
    """Yield where each message's reasoning, content and tool calls are in `text`, the chat as
    rendered. Messages come in order.

    That is what changes when the part does. A search would find "user" in the template's own
    words, and would miss content that the template trims.
    """
    for index, message in enumerate(chat):
        for _, changed in _parts(message):
            other = _render_with(tokenizer, chat, {index: changed})
            if _STAND_IN in other:
                before, after = other.partition(_STAND_IN)[0], other.rpartition(_STAND_IN)[2]
                start, stop = _shared(before, text), len(text) - _shared(after[::-1], text[::-1])
                yield Span(index, message["role"], range(start, stop))


def unwritten(tokenizer: Tokenizer, chat: Chat) -> list[str]:
    """Name the kinds of thing that the chat has, and that the template writes none of."""
    changes: dict[str, dict[int, Message]] = {}
    for index, message in enumerate(chat):
        for kind, changed in _parts(message):
            changes.setdefault(kind, {})[index] = changed
    kinds = [
        k for k, each in changes.items() if _STAND_IN not in _render_with(tokenizer, chat, each)
    ]
    if tools_of(chat) and _render_with(tokenizer, chat, {}) == _render_with(
        tokenizer, list(chat), {}
    ):
        kinds.append("tools")
    return kinds


def answer_starts(tokenizer: Tokenizer, chat: Chat, text: str) -> Iterator[int]:
    """Yield, for each of the assistant's turns, where the prompt for it ends in `text`."""
    for index, message in enumerate(chat):
        if index and message["role"] == "assistant":
            earlier = with_tools(chat[:index], tools_of(chat))
            if text.startswith(
                prompt := render_chat(tokenizer, earlier, add_generation_prompt=True)
            ):
                yield len(prompt)
            else:  # this template writes a turn in another way once more turns follow it
                blank = {"role": "assistant", "content": _STAND_IN}
                yield _shared(_render_with(tokenizer, chat, {index: blank}), text)


def _parts(message: Message) -> Iterator[tuple[str, Message]]:
    """Yield each part's kind, and the message with a stand-in for that part."""
    if thoughts := [key for key in REASONING if message.get(key)]:
        yield "reasoning", message | dict.fromkeys(thoughts, _STAND_IN)
    if message["content"]:
        yield f"{message['role']} messages", message | {"content": _STAND_IN}
    calls = message.get("tool_calls", [])
    for index, call in enumerate(calls):
        blank = call | {"function": {"name": _STAND_IN, "arguments": {_STAND_IN: _STAND_IN}}}
        yield "tool calls", message | {"tool_calls": [*calls[:index], blank, *calls[index + 1 :]]}


def _render_with(tokenizer: Tokenizer, chat: Chat, changes: dict[int, Message]) -> str:
    changed = with_tools(
        (changes.get(at, message) for at, message in enumerate(chat)), tools_of(chat)
    )
    return render_chat(tokenizer, changed, add_generation_prompt=False)


def _shared(first: str, second: str) -> int:
    """Return the length of their common start."""
    if second.startswith(first):  # as a rule, and far faster
        return len(first)
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071, as these are not paths
