"""What tokens spell, with any tokenizer that Megatron's engine takes."""

import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

from nla_megatron.generation.engine_tokenizer import hugging_face_tokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"
"""What a tokenizer gives for a part of a character."""

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    """SentencePiece drops the space that starts a text, so each method asks if one `continues`."""

    def __init__(self, tokenizer: Any) -> None:
        from megatron.core.inference.utils import model_eos_token_ids

        self.ends = model_eos_token_ids(tokenizer)
        self._tokenizer, self._inner = tokenizer, hugging_face_tokenizer(tokenizer)
        self._can_skip = "skip_special_tokens" in inspect.signature(tokenizer.detokenize).parameters
        self._decode_one = functools.cache(self._decode)  # which is what a stream mostly needs
        self.spelling = functools.cache(self._spelling)
        self.is_special = functools.cache(self._is_special)

    def text(self, ids: Sequence[int], *, continues: bool, special: bool = False) -> str:
        decode = self._decode_one if len(ids) == 1 else self._decode
        return decode(tuple(ids), continues, special)

    def _decode(self, ids: Sequence[int], continues: bool, special: bool) -> str:
        options = {"skip_special_tokens": not special} if self._can_skip else {}
        lead, length = self._lead if continues else ([], 0)
        return self._tokenizer.detokenize([*lead, *ids], **options)[length:]

    def _is_special(self, token: int) -> bool:
        return not self.text([token], continues=True)

    def _spelling(self, token: int, *, continues: bool = True) -> bytes:
        """Return a token's bytes, which may be only a part of a character."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        text = self.text([token], continues=continues, special=True)
        if BROKEN in text and self._inner is not None:
            name = self._inner.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if BROKEN not in name:
                alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
                return bytes(alphabet[letter] for letter in name)
        return text.encode()

    @functools.cached_property
    def _lead(self) -> tuple[list[int], int]:
        """A token to decode others after, and its length. Even a null tokenizer reads a digit."""
        tokens = self._tokenizer.tokenize("0")
        texts = {token: self.text([token], continues=False) for token in tokens}
        token = max(texts, key=lambda token: "0" in texts[token])
        return [token], len(texts[token])
