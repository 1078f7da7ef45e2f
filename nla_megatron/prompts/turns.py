"""Which characters of a rendered chat each message wrote, under any template."""

import os
from collections.abc import Iterator

from nla_megatron.data.chats import Chat
from nla_megatron.prompts.tokenizing import Tokenizer, render_chat

_STAND_IN = "\U0010fffd"


def content_spans(tokenizer: Tokenizer, chat: Chat, text: str) -> Iterator[tuple[str, range]]:
    """Yield each message's role, and where its content is in `text`, the chat as rendered.

    That is what changes when the content does. A search would find "user" in the template's own
    words, and would miss content that the template trims.
    """
    for index, message in enumerate(chat):
        changed = [*chat[:index], message | {"content": _STAND_IN}, *chat[index + 1 :]]
        before, found, after = render_chat(
            tokenizer, changed, add_generation_prompt=False
        ).partition(_STAND_IN)
        if found:
            start, stop = _shared(before, text), len(text) - _shared(after[::-1], text[::-1])
            yield message["role"], range(start, stop)


def _shared(first: str, second: str) -> int:
    """Return the length of their common start."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071, as these are not paths
