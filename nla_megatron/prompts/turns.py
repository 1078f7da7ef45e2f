"""Which characters of a rendered chat each message wrote, under any template."""

import os
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from nla_megatron.data.chats import Chat, tools_of, with_tools
from nla_megatron.data.messages import REASONING, Message
from nla_megatron.prompts.tokenizing import Tokenizer, render_chat

_STAND_IN, _MARK = "\U0010fffd", "\U0010fffc"
_MARKS = re.compile(f"{_MARK}([0-9]+ (?:start|end|call)){_MARK}")


class Span(NamedTuple):
    message: int
    role: str
    characters: range


def message_spans(tokenizer: Tokenizer, chat: Chat, text: str) -> Iterator[Span]:
    """Yield where each message's reasoning, content and tool calls are in `text`, the chat as
    rendered. Messages come in order.

    A search would find "user" in the template's own words, and would miss content that the
    template trims. So each part is marked, and where marks change what the template does, each is
    replaced in turn, which takes a rendering for every part.
    """
    for trims in (False, True):
        if (spans := _marked_spans(tokenizer, chat, text, trims=trims)) is not None:
            return iter(spans)
    return _replaced_spans(tokenizer, chat, text)


def _marked_spans(tokenizer: Tokenizer, chat: Chat, text: str, *, trims: bool) -> list[Span] | None:
    """With `trims`, marks go inside a part's outer white space, so that it can still be cut."""

    def split(blank_calls: bool) -> list[str]:
        changes = {at: _marked(m, at, trims, blank_calls) for at, m in enumerate(chat)}
        return _MARKS.split(_render_with(tokenizer, chat, changes))

    pieces = split(blank_calls=False)
    runs, marks = pieces[::2], pieces[1::2]
    has_calls = any(mark.endswith("call") for mark in marks)
    blanked = split(blank_calls=True) if has_calls else pieces
    if "".join(runs) != text or blanked[1::2] != marks:
        return None
    spans, offsets = [], list(accumulate(map(len, runs)))
    for at, mark in enumerate(marks):
        (index, kind), start, stop = mark.split(), offsets[at], offsets[at + 1]
        if kind == "end":
            if marks[at - 1 : at] != [f"{index} start"]:
                return None
            continue
        if kind == "call" and _STAND_IN in (other := blanked[2 * at + 2]):
            # A call ends where the text no longer depends on its arguments.
            stop -= _shared(other.rpartition(_STAND_IN)[2][::-1], runs[at + 1][::-1])
        elif marks[at + 1 : at + 2] != [f"{index} end"]:
            return None
        spans.append(Span(int(index), chat[int(index)]["role"], range(start, stop)))
    return spans


def _marked(message: Message, index: int, trims: bool, blank_calls: bool) -> Message:
    start, end, call = (f"{_MARK}{index} {kind}{_MARK}" for kind in ("start", "end", "call"))
    marked = dict(message)
    for key in ("content", *REASONING):
        part = message.get(key)
        if isinstance(part, str) and (inner := part.strip() if trims else part):
            marked[key] = part.replace(inner, start + inner + end, 1)
    blank = {"arguments": {_STAND_IN: _STAND_IN}} if blank_calls else {}
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [
            each
            | {"function": each["function"] | {"name": call + each["function"]["name"]} | blank}
            for each in calls
        ]
    return marked


def _replaced_spans(tokenizer: Tokenizer, chat: Chat, text: str) -> Iterator[Span]:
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
