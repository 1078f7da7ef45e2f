"""From prompts to token ids: choosing the marker, placing it, and checking that it held."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from itertools import chain
from typing import Any

from nla_megatron.data.chats import tools_of, with_tools
from nla_megatron.data.oracle import MARKER, oracle_sidecar
from nla_megatron.data.precedence import Overrides, merge_sidecars, settle_injection
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.injection.sites import Marker, prompt_sites
from nla_megatron.prompts.templates import INJECT, ar_prompt, av_prompt
from nla_megatron.prompts.tokenizing import (
    Tokenizer,
    as_messages,
    encode_chat,
    encode_texts,
    show_tokens,
)

NO_MARKER = (
    "this model has no sidecar that records a marker, so it takes no vectors. Name one with "
    "--nla-sidecar."
)

type Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""A text, a list of messages, or an object that has one."""

# Rare in English. The usual markers come first, then enclosed CJK, Greek, Hebrew and Cyrillic.
_CANDIDATES = "㊗㈎ωש" + "".join(
    map(
        chr,
        chain(range(0x3200, 0x3400), range(0x3B1, 0x3CA), range(0x5D0, 0x5EB), range(0x430, 0x450)),
    )
)


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, sidecar: Sidecar) -> list[int]:
    """Return the ids of messages, or of a string as one user turn, up to where the answer starts.

    Raises:
        InputError: The prompt is malformed, or an `<INJECT>` did not become a site.
    """
    messages = as_messages(prompt)
    wanted = sum(message["content"].count(INJECT) for message in messages)
    if not wanted:
        return encode_chat(tokenizer, messages, sidecar)
    if sidecar.marker is None:
        raise InputError(
            f"the prompt holds {INJECT}, but no marker is recorded. Name a sidecar that has "
            "tokens.injection_token_id and its neighbours with --nla-sidecar."
        )
    ids = _encode_marked(tokenizer, messages, marker_text(tokenizer, sidecar), sidecar)
    if (found := len(prompt_sites(ids, sidecar.marker))) < wanted:
        raise InputError(
            f"the prompt has {wanted} {INJECT}, of which {found} became sites. "
            + explain_sites(tokenizer, ids, sidecar)
        )
    return ids


def encode_ar_prompt(tokenizer: Tokenizer, text: str, sidecar: Sidecar) -> list[int]:
    """Return the ids of the reconstructor's prompt for an explanation without its tags."""
    return encode_texts(tokenizer, [ar_prompt(text, sidecar)], special=sidecar.adds_special_tokens)[
        0
    ]


def marker_text(tokenizer: Tokenizer, sidecar: Sidecar) -> str:
    """Return the text that stands for a vector."""
    assert sidecar.marker is not None
    return sidecar.injection_char or tokenizer.decode([sidecar.marker.token_id])


def explain_sites(tokenizer: Tokenizer, ids: list[int], sidecar: Sidecar) -> str:
    """Say what a site looks like, and show the first marker in the prompt that is not one."""
    assert sidecar.marker is not None
    marker, char = sidecar.marker, marker_text(tokenizer, sidecar)
    site = show_tokens(tokenizer, [marker.left_id, marker.token_id, marker.right_id])
    others = sorted(set(range(len(ids))) - set(prompt_sites(ids, marker)))

    def is_past_a_marker(count: int) -> bool:
        return char.strip() in tokenizer.decode([ids[i] for i in others[: count + 1]])

    if (first := bisect_left(range(len(others)), True, key=is_past_a_marker)) == len(others):
        return (
            f"A site is the tokens {site}. Write one {INJECT} a vector, placed as in the template."
        )
    around = show_tokens(tokenizer, ids[max(others[first] - 3, 0) : others[first] + 3])
    return (
        f"A site is the tokens {site}, but the prompt has {around}: the marker split, or it or a "
        "neighbour merged with other text. Keep the text around it as in the sidecar's template, "
        "and use that sidecar's tokenizer."
    )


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
    # An oracle's marker has the same neighbours, whichever layer its prompt names.
    example = (
        sidecar.over(oracle_sidecar(0)) if sidecar.injection_char == MARKER else sidecar.example
    )
    if sidecar.injection_char is None or example.av_template is None:
        return sidecar
    marker = _marker_in(tokenizer, as_messages(av_prompt(example)), sidecar.injection_char)
    if marker is None:
        raise InputError(
            f"the marker {sidecar.injection_char!r} is not one token of {tokenizer.name_or_path} "
            "in the sidecar's template. Choose another."
        )
    return replace(sidecar, marker=marker)


def settle_marker(
    overrides: Overrides, recorded: Sidecar | None, tokenizer: Tokenizer | None, *, width: int
) -> Sidecar:
    """Return the sidecar that a trained model takes vectors by, checked against its tokenizer."""
    merged = merge_sidecars(overrides, recorded, width=width)
    if merged.marker is None and merged.injection_char is None:
        raise InputError(NO_MARKER)
    sidecar = settle_injection(overrides, recorded, width=width)
    if tokenizer is not None:
        sidecar = complete_sidecar(tokenizer, sidecar)
        check_tokenizer(tokenizer, sidecar)
    if sidecar.marker is None:
        raise InputError(NO_MARKER)
    return sidecar


def check_tokenizer(tokenizer: Tokenizer, sidecar: Sidecar) -> None:
    """Raise `InputError` unless the tokenizer gives the ids that the sidecar records."""
    sidecar = sidecar.example.at(None)
    try:
        if sidecar.marker is not None and sidecar.role != "ar":
            if (largest := max(astuple(sidecar.marker))) >= len(tokenizer):
                raise InputError(
                    f"the marker needs token {largest}, and there are only {len(tokenizer)}. "
                    "Use the tokenizer that the sidecar was made with."
                )
            char, token = marker_text(tokenizer, sidecar), sidecar.marker.token_id
            if token == tokenizer.unk_token_id or tokenizer.decode([token]).strip() != char.strip():
                alone = show_tokens(tokenizer, tokenizer.encode(char, add_special_tokens=False))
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
            f"the reconstructor's prompt ends in {show_tokens(tokenizer, ids[-len(suffix) :])}, "
            f"but critic_suffix_ids is {suffix}. Use the sidecar's template and tokenizer."
        )


def _encode_marked(
    tokenizer: Tokenizer, messages: list[dict[str, str]], char: str, sidecar: Sidecar | None = None
) -> list[int]:
    marked = [m | {"content": m["content"].replace(INJECT, char)} for m in messages]
    return encode_chat(tokenizer, with_tools(marked, tools_of(messages)), sidecar)


def _marker_in(tokenizer: Tokenizer, messages: list[dict[str, str]], char: str) -> Marker | None:
    ids = _encode_marked(tokenizer, messages, char)
    found = [i for i, token in enumerate(ids) if tokenizer.decode([token]) == char]
    if len(found) != messages[0]["content"].count(INJECT):
        return None
    end = next(i for i in found if i + 1 not in found)
    if found[0] == 0 or end == len(ids) - 1:
        return None
    marker = Marker(ids[end], ids[found[0] - 1], ids[end + 1])
    return marker if prompt_sites(ids, marker) == found else None
