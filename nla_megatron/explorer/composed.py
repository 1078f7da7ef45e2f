"""What is in the composer, as the tokens that the subject reads, and back from those tokens."""

from collections.abc import Iterator
from itertools import count, cycle, islice

from nla_megatron.errors import InputError
from nla_megatron.explorer.protocol import MAX_CHARACTERS, Read, Turn
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.prompts.tokenizing import Tokenizer, render_chat
from nla_megatron.roles.extractor import tokens_to_read
from nla_megatron.weights.model_source import ModelSource

_STAND_IN = "\U0010fffd"


class Composed:
    """A text or a chat. A last answer that the model never ended is left open, as it wrote it."""

    def __init__(self, body: Read, model: ModelSource, limit: int) -> None:
        turns = [turn for turn in body.chat or () if turn.content.strip()]
        if not (turns or body.text.strip()):
            raise InputError("the text is empty. Write something for the model to read.")
        if (size := len(body.text) + sum(len(turn.content) for turn in turns)) > MAX_CHARACTERS:
            raise InputError(
                f"the text has {size:,} characters, and the limit is {MAX_CHARACTERS:,}. "
                "Shorten it."
            )
        chat = [{"role": turn.role, "content": turn.content} for turn in turns]
        has_answer = bool(turns) and turns[-1].role == "assistant"
        is_open = has_answer and len(turns) > 1 and turns[-1].status in ("cut_off", "unfinished")
        self.is_ended = has_answer and not is_open
        self.awaits_answer = bool(turns) and not has_answer

        prompt = chat[:-1] if has_answer and len(chat) > 1 else chat or body.text
        asked = tokens_to_read(model, prompt, add_generation_prompt=len(chat) != has_answer)
        if is_open:
            self.tokens = Tokens.of(model.tokenizer, asked.text + turns[-1].content, special=False)
        else:
            self.tokens = tokens_to_read(model, chat) if has_answer else asked
        ids = self.tokens.ids
        if len(ids) > limit:
            raise InputError(
                f"the text has {len(ids):,} tokens, and the limit is {limit:,}. Shorten it."
            )
        self.prompt_length = len(asked.ids if ids[: len(asked.ids)] == asked.ids else ids)
        """The whole of a text, or a chat up to where the model's last answer starts."""


def chats_in(text: str, tokenizer: Tokenizer) -> Iterator[Read]:
    """Yield the chats that the template may have written as `text`, those of more turns first."""
    found: list[list[Turn]] = []
    for opening in ([], ["system"]) if tokenizer.chat_template else ():
        for length in count(1):
            roles = [*opening, *islice(cycle(["user", "assistant"]), length)]
            if not (turns := _turns_in(text, roles, tokenizer)):
                break
            found.append(turns)
    # A tie goes to the chat with no system turn, since some templates write one of their own.
    found.sort(key=lambda turns: -sum(turn.role != "system" for turn in turns))
    return (Read(chat=turns) for turns in found)


def _turns_in(text: str, roles: list[str], tokenizer: Tokenizer) -> list[Turn] | None:
    """Cut `text` at the words that the template puts around the turns of such a chat."""
    chat = [{"role": role, "content": _STAND_IN} for role in roles]
    try:
        start, *gaps = render_chat(tokenizer, chat, add_generation_prompt=False).split(_STAND_IN)
    except InputError:  # it has no such role
        return None
    if not (text.startswith(start) and len(gaps) == len(roles) and all(gaps)):
        return None
    rest, turns = text.removeprefix(start), []
    for role, gap in zip(roles, gaps, strict=True):
        content, has_gap, rest = rest.partition(gap)
        if not (has_gap and content.strip()):
            return None
        turns.append(Turn(role=role, content=content))
    return turns
