"""Every row's tokens, made once: tokenizing a row takes several times longer than reading it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from nla_megatron import __version__
from nla_megatron.data.activations import Activations
from nla_megatron.data.disk_cache import Records, built, digest, write_records
from nla_megatron.data.row_readers import VECTOR
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.textfiles import is_unicode
from nla_megatron.errors import InputError
from nla_megatron.injection.sites import prompt_sites
from nla_megatron.prompts.markers import check_ar_suffix, encode_prompt, explain_sites
from nla_megatron.prompts.templates import INJECT, ar_prompt, av_prompt, unwrap_explanation
from nla_megatron.prompts.tokenizing import Tokenizer, encode_texts, end_of_turn_id


@dataclass(frozen=True)
class Encoded:
    prompt: list[int]
    sites: list[int]
    response: list[int]


class TokenTable:
    """`records[i]` is row i's tokens then its sites, as int32, or else why it has none.

    `shapes[i]` is its length, 0 for a bad row, and its prompt's length.
    """

    def __init__(
        self, data: Activations, tokenizer: Tokenizer, sidecar: Sidecar, responses: bool
    ) -> None:
        encoder = _Encoder(data, tokenizer, sidecar, responses)
        cache = data.cache and data.cache / f"tokens-{encoder.fingerprint()}"
        with built(cache, encoder.write) as folder:
            self.records = Records(folder / "tokens.bin")
            self.shapes: np.ndarray = np.load(folder / "shapes.npy")


class _Encoder:
    def __init__(
        self, data: Activations, tokenizer: Tokenizer, sidecar: Sidecar, responses: bool
    ) -> None:
        self.data, self.tokenizer, self.sidecar = data, tokenizer, sidecar
        self.is_ar = sidecar.role == "ar"
        self.responses = responses and not self.is_ar
        self.end = [end_of_turn_id(tokenizer)] if self.responses else []
        self.shared_prompt = None
        if "prompt" not in data.columns and not self.is_ar:
            if sidecar.av_template is None:
                raise InputError(
                    f"{data.path} has no prompt column (it has {', '.join(data.columns)}), and "
                    "the sidecar has no prompt_templates.av. Add one of them."
                )
            self.shared_prompt = av_prompt(sidecar)
        self.seen: dict[tuple[str, int], Encoded | str] = {}

    def fingerprint(self) -> str:
        tokenizer, sidecar = self.tokenizer, self.sidecar
        backend = getattr(tokenizer, "backend_tokenizer", None)
        return digest(
            (__version__, self.data.rows, self.is_ar, self.end, self.shared_prompt),
            (
                sidecar.marker,
                sidecar.injection_char,
                sidecar.ar_template,
                sidecar.critic_suffix_ids,
                sidecar.special_tokens,
            ),
            # Also settles the back end's padding and truncation, which are part of its text.
            encode_prompt(tokenizer, "Hello.", sidecar),
            backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
            tokenizer.chat_template,
        )

    def write(self, folder: Path) -> None:
        shapes = np.zeros((len(self.data), 2), np.int32)
        label = f"Tokenizing {self.data.path.name}"
        rows = tqdm(self._rows(), label, len(self.data), unit=" rows", delay=3, mininterval=2)
        with write_records(folder / "tokens.bin") as add:
            for row, result in enumerate(rows):
                if isinstance(result, InputError):
                    add(str(result).encode(errors="backslashreplace"))
                    continue
                shapes[row] = len(result.prompt) + len(result.response), len(result.prompt)
                add(np.array(result.prompt + result.response + result.sites, np.int32).tobytes())
        np.save(folder / "shapes.npy", shapes)

    def _rows(self) -> Iterator[Encoded | InputError]:
        for rows in batched(range(len(self.data)), 512):
            cells = [self.data.fields(row) for row in rows]
            texts = [self._text(fields) for fields in cells]
            sound = [text if isinstance(text, str) else "" for text in texts]
            special = self.is_ar and self.sidecar.adds_special_tokens
            encoded = encode_texts(self.tokenizer, sound, special=special)
            for row, fields, text, ids in zip(rows, cells, texts, encoded, strict=True):
                count = int(self.data.counts[row])
                try:
                    if isinstance(text, InputError):
                        yield text
                    else:
                        yield self._ar(ids, count) if self.is_ar else self._av(fields, ids, count)
                except InputError as error:
                    yield error

    def _text(self, fields: dict[str, Any]) -> str | InputError:
        """Return the row's plain text: the verbalizer's response, or the reconstructor's prompt."""
        prompt = fields.get("prompt")
        if self.is_ar and isinstance(prompt, str) and not self._is_av_prompt(prompt, fields):
            return _checked("prompt", fields)
        if not (self.is_ar or self.responses):
            return ""
        response = _checked("response", fields)
        if self.is_ar and isinstance(response, str):
            return ar_prompt(unwrap_explanation(response), self.sidecar)
        return response

    def _is_av_prompt(self, prompt: str, fields: dict[str, Any]) -> bool:
        if self.sidecar.stage == "ar_sft" and not fields.get("response"):
            return False  # its explanation may quote anything
        char = self.sidecar.injection_char
        return INJECT in prompt or bool(char and char in prompt and fields.get("response"))

    def _ar(self, ids: list[int], count: int) -> Encoded:
        if count != 1:
            raise InputError(
                f"it has {count} vectors, and the reconstructor needs one as its target."
            )
        check_ar_suffix(self.tokenizer, ids, self.sidecar)
        return Encoded(ids, [], [])

    def _av(self, fields: dict[str, Any], response: list[int], count: int) -> Encoded:
        # Most files repeat one prompt, or a few, and so too whatever is wrong with it.
        prompt = self.shared_prompt or fields.get("prompt")
        if (key := (repr(prompt), count)) not in self.seen:
            if len(self.seen) >= 4096:
                self.seen.clear()
            try:
                self.seen[key] = self._prompt(prompt, count)
            except InputError as error:
                self.seen[key] = str(error)
        if isinstance(result := self.seen[key], str):
            raise InputError(result)
        return Encoded(result.prompt, result.sites, response + self.end)

    def _prompt(self, prompt: Any, count: int) -> Encoded:
        ids = encode_prompt(self.tokenizer, prompt, self.sidecar)
        sites = prompt_sites(ids, self.sidecar.marker) if self.sidecar.marker else []
        if len(sites) == count:
            return Encoded(ids, sites, [])
        if self.sidecar.marker is None:
            advice = "No marker is recorded: name a sidecar that has one with --nla-sidecar."
        elif VECTOR not in self.data.columns:
            advice = f"The file has no column {VECTOR}, only {', '.join(self.data.columns)}."
        else:
            advice = explain_sites(self.tokenizer, ids, self.sidecar)
        raise InputError(
            f"it has {count} vector(s) for {len(sites)} site(s) in its prompt. {advice}"
        )


def _checked(column: str, fields: dict[str, Any]) -> str | InputError:
    text = fields.get(column)
    if text is None or (isinstance(text, str) and not text.strip()):
        return InputError(f"its {column} is missing or empty. Fill it in, or drop the row.")
    if not isinstance(text, str):
        return InputError(f"its {column} must be text, not {text!r:.40}.")
    if not is_unicode(text):
        return InputError(f"its {column} is not valid Unicode. Save it as UTF-8.")
    return text
