"""Prompts and responses as text: templates, and the explanation's tags."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from nla_megatron.errors import InputError

if TYPE_CHECKING:  # it loads torch, which the client does without
    from nla_megatron.data.sidecar import Sidecar

INJECT = "<INJECT>"
DEFAULT_AV_TEMPLATE = "Explain this activation vector: <concept>{injection_char}</concept>"
DEFAULT_AR_TEMPLATE = "Summary of the following text: <text>{explanation}</text> <summary>"
LAYER_TAG = "[Layer {layer}] "
"""Starts the prompt of a reconstructor for several layers."""
LINE_BREAK, SPACE = " \\n", " _"
"""End a label whose last token is white space, which an explanation cannot end in."""


def fill(template: str, **fields: str) -> str:
    """Replace each `{name}` and undouble `{{` and `}}`. Other braces, and values, are text."""
    table = {"{{": "{", "}}": "}"} | {f"{{{name}}}": value for name, value in fields.items()}
    return _any_of(*table).sub(lambda match: table[match[0]], template)


@functools.cache
def _any_of(*texts: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))


def wrap_explanation(text: str) -> str:
    """Return the response that a verbalizer is trained to give."""
    return f"<explanation>\n{text}\n</explanation>"


def unwrap_explanation(response: str) -> str:
    """Return the text inside the tags. Without them, or cut short, return what there is."""
    return response.split("<explanation>", 1)[-1].partition("</explanation>")[0].strip()


def whitespace_sign(text: str) -> str:
    """Return the sign for the white space that `text` ends in, if it ends in any."""
    ending = text[len(text.rstrip()) :]
    return LINE_BREAK if "\n" in ending else SPACE if ending else ""


def without_outer_tags(answer: str) -> str:
    """Like `unwrap_explanation`, for an answer of any form: no text beside the tags is dropped."""
    return answer.strip().removeprefix("<explanation>").removesuffix("</explanation>").strip()


def without_broken_tag(answer: str) -> str:
    """Return an answer that was cut off, less the start of a tag that it may end in."""
    head, bracket, tail = answer.rpartition("<")
    return head if bracket and "explanation>".startswith(tail.removeprefix("/")) else answer


@dataclass(frozen=True)
class Explanation:
    """A verbalizer's answer, without its tags."""

    text: str
    status: Literal["complete", "cut_off", "empty"]
    """`cut_off` means that the limit on new tokens came first, whether or not there is text."""

    @classmethod
    def of(cls, answer: str, *, ended: bool) -> Explanation:
        """`ended` says that the model stopped by itself."""
        if not (ended or "</explanation>" in answer):
            return cls(unwrap_explanation(without_broken_tag(answer)), "cut_off")
        text = unwrap_explanation(answer)
        return cls(text, "complete" if text else "empty")


def av_prompt(sidecar: Sidecar) -> str:
    """Return the verbalizer's prompt, with `<INJECT>` where the vector goes."""
    if sidecar.av_template is None:
        raise InputError(
            "the sidecar records no prompt. Add prompt_templates.av to it: the prompt used in "
            "training, with {injection_char} where the vector goes. For an oracle, pass "
            "--nla-oracle and --nla-extract-layer."
        )
    prompt = fill(sidecar.with_layer(sidecar.av_template), injection_char=INJECT)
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
    return fill(sidecar.with_layer(template), explanation=text)
