"""Hugging Face tokenizers, with their differences in BOS, EOS and chat templates evened out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from nla_megatron.data.chats import Chat, as_chat, tools_of
from nla_megatron.data.checkpoint_folder import tokenizer_location
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError, cause_of

type Tokenizer = Any

_PROBE = "PROBE"


def load_tokenizer(name_or_folder: str | Path) -> Tokenizer:
    """Load a Hugging Face tokenizer. Code that comes with it is never run."""
    from transformers import AutoTokenizer  # takes seconds, which not every caller should pay

    location = tokenizer_location(name_or_folder)
    advice = "Give a Hugging Face name, or a folder that holds tokenizer.json."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            location,
            trust_remote_code=False,
            mistral_format=False,  # mistral-common's tokenizer has no chat template
            clean_up_tokenization_spaces=False,  # which would turn " ?" into "?"
        )
    except Exception as error:  # the Hub client and each back end have their own types
        cause = cause_of(error)
        raise InputError(f"cannot load the tokenizer {name_or_folder}: {cause} {advice}") from None
    if type(tokenizer).__name__ == "MistralCommonBackend":  # before `mistral_format` was added
        raise InputError(f"to read {name_or_folder} beside mistral-common, upgrade transformers.")
    # Given a model's config alone, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{name_or_folder} has no tokenizer files. {advice}")
    return tokenizer


def encode_texts(
    tokenizer: Tokenizer, texts: list[str], *, special: bool = True
) -> list[list[int]]:
    """Tokenize plain texts. With `special`, add the tokenizer's own tokens, but never two BOS."""
    if not texts:
        return []
    encoded = tokenizer(
        texts, add_special_tokens=special, return_attention_mask=False, verbose=False
    )
    doubled = [tokenizer.bos_token_id] * 2
    return [ids[1:] if special and ids[:2] == doubled else ids for ids in encoded["input_ids"]]


def as_messages(prompt: Any) -> Chat:
    """Return a prompt as chat messages, or say what is wrong with it."""
    if not prompt:
        raise InputError("the prompt is missing or empty.")
    if not isinstance(prompt, str | list | tuple | Mapping):
        raise InputError(f"the prompt must be text, or a chat. It is {prompt!r:.80}.")
    return as_chat([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)


def render_chat(
    tokenizer: Tokenizer,
    messages: list[dict[str, Any]],
    *,
    add_generation_prompt: bool,
    **options: bool,
) -> str:
    """Return a chat as the tokenizer's template writes it, with its tools if it is a `Chat`."""
    try:
        return tokenizer.apply_chat_template(
            list(messages),
            tools=tools_of(messages) or None,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **options,
        )
    except (TemplateError, TypeError, ValueError) as error:  # a template is a program
        raise InputError(f"the tokenizer's chat template refuses the messages: {error}") from None


def encode_chat(
    tokenizer: Tokenizer, messages: list[dict[str, str]], sidecar: Sidecar | None = None
) -> list[int]:
    """Return the ids of a chat up to where the answer starts. With no template, of its text."""
    sidecar = sidecar or Sidecar()
    special = sidecar.adds_special_tokens
    if not tokenizer.chat_template:
        text = "\n".join(message["content"] for message in messages)
        return encode_texts(tokenizer, [text], special=special)[0]
    text = render_chat(tokenizer, messages, add_generation_prompt=True, **sidecar.template_options)
    ids = encode_texts(tokenizer, [text], special=False)[0]
    bos = [tokenizer.bos_token_id]
    # Most templates write the BOS themselves. The rest leave it to the tokenizer.
    return bos + ids if special and ids[:1] != bos and tokenizer.encode("a")[:1] == bos else ids


def end_of_turn_id(tokenizer: Tokenizer) -> int:
    """Return the token that ends an answer. Gemma's, for one, is not its EOS."""
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        tail = tokenizer.apply_chat_template(turns, tokenize=False).rpartition(_PROBE)[2]
        for token in tokenizer.encode(tail, add_special_tokens=False):
            added = tokenizer.added_tokens_decoder.get(token)
            if added is not None and added.content.strip():
                return token
    if tokenizer.eos_token_id is None:
        raise InputError(f"the tokenizer {tokenizer.name_or_path} has no EOS. Set its eos_token.")
    return tokenizer.eos_token_id


def show_tokens(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Return tokens as an error message shows them: each one's text and id."""
    return " ".join(f"{tokenizer.decode([token])!r}({token})" for token in ids)
