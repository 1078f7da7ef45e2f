"""From prompts to token ids: templates, the marker, and the explanation's tags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from nla_megatron.errors import InputError
from nla_megatron.formats.sidecar import Sidecar
from nla_megatron.formats.textfiles import is_unicode
from nla_megatron.injection.sites import Marker, prompt_sites

type Tokenizer = Any
"""A Hugging Face tokenizer."""
type Prompt = str | Sequence[Mapping[str, Any]]

INJECT = "<INJECT>"
DEFAULT_AV_TEMPLATE = "Explain this activation vector: <concept>{injection_char}</concept>"
DEFAULT_AR_TEMPLATE = "Summary of the following text: <text>{explanation}</text> <summary>"

# Rare in English. The usual markers come first, then enclosed CJK, Greek, Hebrew and Cyrillic.
_CANDIDATES = "㊗㈎ωש" + "".join(
    map(
        chr,
        chain(range(0x3200, 0x3400), range(0x3B1, 0x3CA), range(0x5D0, 0x5EB), range(0x430, 0x450)),
    )
)


def load_tokenizer(name_or_folder: str | Path) -> Tokenizer:
    """Load a Hugging Face tokenizer. Code that comes with it is never run."""
    from transformers import AutoTokenizer  # takes seconds, which not every caller should pay

    advice = "Give a Hugging Face name, or a folder that holds tokenizer.json."
    try:
        tokenizer = AutoTokenizer.from_pretrained(str(name_or_folder), trust_remote_code=False)
    except Exception as error:  # the Hub client and each back end have their own types
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"cannot load the tokenizer {name_or_folder}: {reason} {advice}") from None
    # Given a model's config alone, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{name_or_folder} has no tokenizer files. {advice}")
    return tokenizer


def fill(template: str, **fields: str) -> str:
    """Replace each `{name}` and undouble `{{` and `}}`. Other braces, and values, are text."""
    table = {"{{": "{", "}}": "}"} | {f"{{{name}}}": value for name, value in fields.items()}
    return re.sub("|".join(map(re.escape, table)), lambda match: table[match[0]], template)


def wrap_explanation(text: str) -> str:
    """Return the response that a verbalizer is trained to give."""
    return f"<explanation>\n{text}\n</explanation>"


def unwrap_explanation(response: str) -> str:
    """Return the text inside the tags. Without them, or cut short, return what there is."""
    return response.split("<explanation>", 1)[-1].partition("</explanation>")[0].strip()


def av_prompt(sidecar: Sidecar) -> str:
    """Return the verbalizer's prompt, with `<INJECT>` where the vector goes."""
    if sidecar.av_template is None:
        raise InputError(
            "the sidecar records no prompt. Add prompt_templates.av to it: the prompt used in "
            "training, with {injection_char} where the vector goes."
        )
    prompt = fill(sidecar.av_template, injection_char=INJECT)
    if INJECT not in prompt and sidecar.injection_char:
        prompt = prompt.replace(sidecar.injection_char, INJECT)
    if INJECT not in prompt:
        raise InputError(f"the template {sidecar.av_template!r} needs {{injection_char}} in it.")
    return prompt


def ar_prompt(text: str, sidecar: Sidecar) -> str:
    """Return the reconstructor's prompt for an explanation without its tags."""
    template = sidecar.ar_template or DEFAULT_AR_TEMPLATE
    if "{explanation}" not in template:
        raise InputError(f"the template {template!r} needs {{explanation}} in it.")
    return fill(template, explanation=text)


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, sidecar: Sidecar) -> list[int]:
    """Return the ids of messages, or of a string as one user turn, up to where the answer starts.

    Raises:
        InputError: The prompt is malformed, or an `<INJECT>` did not become a site.
    """
    messages = as_messages(prompt)
    wanted = sum(message["content"].count(INJECT) for message in messages)
    if not wanted:
        return _encode_chat(tokenizer, messages, INJECT)
    if sidecar.marker is None:
        raise InputError(
            f"the prompt holds {INJECT}, but no marker is recorded. Name a sidecar that has "
            "tokens.injection_token_id and its neighbours with --nla-sidecar."
        )
    char = marker_text(tokenizer, sidecar)
    ids = _encode_chat(tokenizer, messages, char)
    if (found := len(prompt_sites(ids, sidecar.marker))) < wanted:
        raise InputError(
            f"the prompt has {wanted} {INJECT}, of which {found} became sites. "
            + explain_sites(tokenizer, ids, sidecar)
        )
    return ids


def encode_ar_prompt(tokenizer: Tokenizer, text: str, sidecar: Sidecar) -> list[int]:
    """Return the ids of the reconstructor's prompt for an explanation without its tags."""
    return encode_texts(tokenizer, [ar_prompt(text, sidecar)])[0]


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


def as_messages(prompt: Any) -> list[dict[str, str]]:
    """Return a prompt as chat messages, or say what is wrong with it."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not prompt:
        raise InputError("the prompt is missing or empty.")
    if not isinstance(messages, Sequence) or not all(
        isinstance(m, Mapping) and all(isinstance(m.get(key), str) for key in ("role", "content"))
        for m in messages
    ):
        raise InputError(
            f"the prompt must be text, or a list of messages with text in `role` and `content`, "
            f"not {prompt!r:.80}."
        )
    if not all(is_unicode(message["content"]) for message in messages):
        raise InputError("the prompt is not valid Unicode. Save it as UTF-8.")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def end_of_turn_id(tokenizer: Tokenizer) -> int:
    """Return the token that ends an answer. Gemma's, for one, is not its EOS."""
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": INJECT}]
        tail = tokenizer.apply_chat_template(turns, tokenize=False).rpartition(INJECT)[2]
        for token in tokenizer.encode(tail, add_special_tokens=False):
            added = tokenizer.added_tokens_decoder.get(token)
            if added is not None and added.content.strip():
                return token
    if tokenizer.eos_token_id is None:
        raise InputError(f"the tokenizer {tokenizer.name_or_path} has no EOS. Set its eos_token.")
    return tokenizer.eos_token_id


def marker_text(tokenizer: Tokenizer, sidecar: Sidecar) -> str:
    """Return the text that stands for a vector."""
    assert sidecar.marker is not None
    if max(ids := vars(sidecar.marker).values()) >= len(tokenizer):
        raise InputError(
            f"the sidecar's marker uses token {max(ids)}, but {tokenizer.name_or_path} has only "
            f"{len(tokenizer)} tokens. Use the tokenizer that the sidecar was made with."
        )
    return sidecar.injection_char or tokenizer.decode([sidecar.marker.token_id])


def explain_sites(tokenizer: Tokenizer, ids: list[int], sidecar: Sidecar) -> str:
    """Say what a site looks like, and show what the prompt has instead."""
    assert sidecar.marker is not None
    marker, char = sidecar.marker, marker_text(tokenizer, sidecar)
    sites = prompt_sites(ids, marker)
    site = _show(tokenizer, [marker.left_id, marker.token_id, marker.right_id])
    others = [i for i in range(len(ids)) if i not in sites]
    for length in range(1, 5):  # a character is at most four byte tokens
        for i in others:
            window = ids[i : i + length]
            if marker.token_id in window[1:]:
                continue
            if window[0] == marker.token_id or char.strip() in tokenizer.decode(window):
                around = _show(tokenizer, ids[max(i - 2, 0) : i + length + 2])
                return (
                    f"A site is the tokens {site}, but the prompt has {around}: "
                    "the marker split, or it or a neighbour merged with other text. Keep the text "
                    "around it as in the sidecar's template, and use that sidecar's tokenizer."
                )
    return f"A site is the tokens {site}. Write one {INJECT} a vector, placed as in the template."


def choose_marker(tokenizer: Tokenizer, template: str) -> tuple[str, Marker]:
    """Return a rare character that stays one token in this template, and its ids."""
    messages = as_messages(av_prompt(Sidecar(av_template=template)))
    taken = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
    spare = [token for token in tokenizer.get_added_vocab() if token not in taken and token.strip()]
    alone = encode_texts(tokenizer, list(_CANDIDATES), special=False)
    # The reference implementation also wants the marker to be one token on its own.
    by_length = sorted(zip(_CANDIDATES, alone, strict=True), key=lambda pair: len(pair[1]))
    for char in chain((char for char, ids in by_length if len(ids) <= 2), spare):
        if char not in template and (marker := _marker_in(tokenizer, messages, char)):
            return char, marker
    raise InputError(
        f"no character stays one token in the template {template!r}. Put the slot between "
        "tags with no space, as in <concept>{injection_char}</concept>."
    )


def critic_suffix_ids(tokenizer: Tokenizer, template: str) -> tuple[int, ...]:
    """Return the tokens after `{explanation}`, less the first, which merges with the text."""
    suffix = ar_prompt(INJECT, Sidecar(ar_template=template)).rpartition(INJECT)[2]
    return tuple(tokenizer.encode(suffix, add_special_tokens=False)[1:])


def complete_sidecar(tokenizer: Tokenizer, sidecar: Sidecar) -> Sidecar:
    """Fill in what follows from the tokenizer: the marker's text, or its ids from its text."""
    if sidecar.marker is not None:
        return replace(sidecar, injection_char=marker_text(tokenizer, sidecar))
    if sidecar.injection_char is None or sidecar.av_template is None:
        return sidecar
    marker = _marker_in(tokenizer, as_messages(av_prompt(sidecar)), sidecar.injection_char)
    if marker is None:
        raise InputError(
            f"the marker {sidecar.injection_char!r} is not one token of {tokenizer.name_or_path} "
            "in the sidecar's template. Choose another."
        )
    return replace(sidecar, marker=marker)


def check_tokenizer(tokenizer: Tokenizer, sidecar: Sidecar) -> None:
    """Raise `InputError` unless the tokenizer gives the ids that the sidecar records."""
    try:
        if sidecar.marker is not None and sidecar.role != "ar":
            char, token = marker_text(tokenizer, sidecar), sidecar.marker.token_id
            if token == tokenizer.unk_token_id or tokenizer.decode([token]).strip() != char.strip():
                alone = _show(tokenizer, tokenizer.encode(char, add_special_tokens=False))
                raise InputError(
                    f"the marker {char!r} should be token {token}, but it is {alone}. "
                    "Use the tokenizer that the sidecar was made with."
                )
            if sidecar.av_template is not None:
                encode_prompt(tokenizer, av_prompt(sidecar), sidecar)
        if sidecar.role == "ar" or sidecar.ar_template is not None:
            check_ar_suffix(tokenizer, encode_ar_prompt(tokenizer, "Text.", sidecar), sidecar)
    except InputError as error:
        raise InputError(
            f"the tokenizer {tokenizer.name_or_path} disagrees with the sidecar: {error}"
        ) from None


def check_ar_suffix(tokenizer: Tokenizer, ids: list[int], sidecar: Sidecar) -> None:
    """The reconstructor reads its prompt's last token, so the ending must be the recorded one."""
    suffix = list(sidecar.critic_suffix_ids or ())
    if suffix and ids[-len(suffix) :] != suffix:
        raise InputError(
            f"the reconstructor's prompt ends in {_show(tokenizer, ids[-len(suffix) :])}, but "
            f"critic_suffix_ids is {suffix}. Use the sidecar's template and tokenizer."
        )


def _encode_chat(tokenizer: Tokenizer, messages: list[dict[str, str]], char: str) -> list[int]:
    messages = [m | {"content": m["content"].replace(INJECT, char)} for m in messages]
    if not tokenizer.chat_template:
        return encode_texts(tokenizer, ["\n".join(m["content"] for m in messages)])[0]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise InputError(f"the tokenizer's chat template refuses the messages: {error}") from None
    ids = encode_texts(tokenizer, [text], special=False)[0]
    bos = [tokenizer.bos_token_id]
    # Most templates write the BOS themselves. The rest leave it to the tokenizer.
    return bos + ids if ids[:1] != bos and tokenizer.encode("a")[:1] == bos else ids


def _marker_in(tokenizer: Tokenizer, messages: list[dict[str, str]], char: str) -> Marker | None:
    ids = _encode_chat(tokenizer, messages, char)
    found = [i for i, token in enumerate(ids) if tokenizer.decode([token]) == char]
    if len(found) != messages[0]["content"].count(INJECT):
        return None
    end = next(i for i in found if i + 1 not in found)
    if found[0] == 0 or end == len(ids) - 1:
        return None
    marker = Marker(ids[end], ids[found[0] - 1], ids[end + 1])
    return marker if prompt_sites(ids, marker) == found else None


def _show(tokenizer: Tokenizer, ids: list[int]) -> str:
    return " ".join(f"{tokenizer.decode([token])!r}({token})" for token in ids)
