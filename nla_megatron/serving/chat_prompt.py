"""From a chat to its prompt, through the model's template."""

import functools
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

from nla_megatron.compat import chat_endpoint as stock
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.generation.transcript import Transcript
from nla_megatron.generation.vocabulary import Vocabulary
from nla_megatron.prompts.templates import INJECT
from nla_megatron.prompts.tokenizing import Tokenizer, encode_chat
from nla_megatron.serving.chat_reply import ChatStyle
from nla_megatron.serving.prompt_reader import Prompt, PromptReader
from nla_megatron.serving.request_body import ChatBody

type Turns = list[dict[str, Any]]


class ChatPrompt:
    """One request's. Use it on the one thread that owns the reader's tokenizer."""

    def __init__(self, reader: PromptReader, vocabulary: Vocabulary, style: ChatStyle) -> None:
        self._reader, self._vocabulary, self._style = reader, vocabulary, style
        self._options, inner = style.options, reader.inner
        own = self._options.chat_template_kwargs.get("chat_template")
        self._has_template = inner is not None and bool(own or inner.chat_template)
        self._sidecar = reader.contract.sidecar or Sidecar()
        self._bos = getattr(reader.tokenizer, "bos", None)

    def read(self, values: dict[str, Any], body: ChatBody) -> Prompt:
        reader = self._reader
        reader.check_size(len(body.messages))
        turns = stock.sanitize_messages_for_template(values["messages"])
        placeholders = sum(turn["content"].count(INJECT) for turn in turns)
        turns = [turn | {"content": reader.mark(turn["content"])} for turn in turns]
        self._check_tools(turns)

        last, answer = stock.last_assistant_message(turns)
        carried = body.offload_params
        if carried is not None and stock.has_previous_turn_tokens(answer):
            raise InputError("send offload_params or an earlier answer's token ids, not both.")
        if carried is not None and answer and self._has_template:
            # The script's engine has the earlier tokens in a store, and puts them in itself.
            history = self._encode(turns[: last + 1], add_generation_prompt=False)
            ends = stock.eos_token_ids(reader.tokenizer)
            carried = stock.replace_prefix_tokens_metadata(ends, history, carried)

        ids = self._without_bos(self._with_earlier_tokens(turns))
        if (add_bos := values.get("add_BOS")) is None:
            add_bos = reader.inner is not None and _trained_with_bos(reader.inner, self._sidecar)
        if add_bos and self._bos is not None:
            ids = [self._bos, *ids]
        return reader.with_vectors(ids, placeholders, body, offload_params=carried)

    def _check_tools(self, turns: Turns) -> None:
        options = self._options
        if self._style.parsers:
            return
        if options.tool_choice not in (None, "none", "auto"):
            raise InputError("tool_choice cannot force a call: this server has no tool parser.")
        if options.tools_requested and self._render(turns) == self._render(turns, tools=None):
            raise InputError("tools are not supported: this model's chat template ignores them.")

    def _with_earlier_tokens(self, turns: Turns) -> list[int]:
        """A returned message holds its tokens. Keep them, if the chat still says what they do."""
        fresh = self._encode(turns)
        last, answer = stock.last_assistant_message(turns)
        wanted = self._options.prevent_retokenization and self._has_template
        if not (wanted and last and stock.has_previous_turn_tokens(answer)):
            return fresh
        asked, answered = answer["prompt_token_ids"], answer["generation_token_ids"]
        self._reader.check_size(len(asked) + len(answered))
        self._reader.contract.check_ids(asked + answered)
        is_unchanged = (
            self._says(answer, answered)
            and (
                self._same_text(asked, self._encode(turns[:last]))
                # A template may leave out what earlier tokens held, such as reasoning.
                or self._same_text(asked, self._with_earlier_tokens(turns[:last]))
            )
        )
        if not is_unchanged:
            return fresh
        history = self._encode(turns[: last + 1], add_generation_prompt=False)
        ends = stock.eos_token_ids(self._reader.tokenizer)
        try:
            return stock.replace_prefix_tokens(ends, asked + answered, history, fresh)
        except ValueError:  # no end token shows where the template ends a turn
            return fresh

    def _says(self, turn: dict[str, Any], ids: list[int]) -> bool:
        transcript = Transcript(self._vocabulary, continues=False)
        transcript.read_whole(ids)
        [given] = stock.sanitize_messages_for_template([self._style.message(transcript.text)])
        reasoning = given.get("reasoning_content")
        return (
            turn["content"].strip() == given["content"].strip()
            and turn.get("reasoning_content") in (None, reasoning)
            and _functions(turn) == _functions(given)
        )

    def _same_text(self, *prompts: list[int]) -> bool:
        decode = functools.partial(self._vocabulary.text, continues=False, special=True)
        return len({decode(self._without_bos(ids)) for ids in prompts}) == 1

    def _without_bos(self, ids: Sequence[int]) -> list[int]:
        return list(dropwhile(lambda token: token == self._bos, ids))

    def _encode(self, turns: Turns, **settings: Any) -> list[int]:
        reader = self._reader
        text = reader.checked(self._render(turns, **settings))
        if reader.inner is None or not self._has_template:
            return reader.tokenizer.tokenize(text)
        return reader.inner.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, turns: Turns, **settings: Any) -> str:
        if self._reader.inner is None or not self._has_template:
            return "\n".join(turn["content"] for turn in turns)
        tools = stock.sanitize_tools_for_template(self._options.tools)
        settings = {"tools": tools, "add_generation_prompt": True} | settings
        options = self._sidecar.template_options | self._options.chat_template_kwargs
        try:
            return self._reader.inner.apply_chat_template(
                turns, tokenize=False, **settings, **options
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise InputError(f"the chat template refuses the messages: {error!s:.300}") from None


def _functions(turn: dict[str, Any]) -> list[Any]:
    calls = turn.get("tool_calls")
    calls = calls if isinstance(calls, list) else []
    return [isinstance(call, dict) and call.get("function") for call in calls]


@functools.cache
def _trained_with_bos(tokenizer: Tokenizer, sidecar: Sidecar) -> bool:
    ids = encode_chat(tokenizer, [{"role": "user", "content": "?"}], sidecar)
    return ids[0] == tokenizer.bos_token_id
