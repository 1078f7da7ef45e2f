"""A reconstructor's samples with their explanations cut short, as `rl` will give them to it."""

import random
from dataclasses import dataclass, replace

from nla_megatron.data.row_readers import LAYER
from nla_megatron.errors import InputError
from nla_megatron.prompts.samples import Sample, Samples
from nla_megatron.prompts.templates import ar_prompt, unwrap_explanation
from nla_megatron.prompts.tokenizing import encode_texts

WHOLE_SHARE = 0.5
"""Of the samples. The reconstructor must still read whole explanations."""


@dataclass(frozen=True)
class Cuts:
    samples: Samples
    shortest: int
    """In tokens of the explanation."""

    def check(self) -> None:
        if self.samples.sidecar.role != "ar":
            raise InputError("--nla-cut-explanations is for a reconstructor. Drop it.")
        if self._explanation(0) is None:
            raise self.samples.activations.error(
                0, "its prompt does not follow the sidecar's template, so nothing can be cut."
            )

    def sample(self, row: int, draw: random.Random) -> Sample:
        whole, tokenizer = self.samples[row], self.samples.tokenizer
        if draw.random() < WHOLE_SHARE or (text := self._explanation(row)) is None:
            return whole
        [ids] = encode_texts(tokenizer, [text], special=False)
        if len(ids) <= self.shortest:
            return whole
        kept = ids[: draw.randrange(self.shortest, len(ids))]
        cut = tokenizer.decode(kept, clean_up_tokenization_spaces=False).strip()
        special = self.samples.sidecar.adds_special_tokens
        [tokens] = encode_texts(tokenizer, [self._prompt(row, cut)], special=special)
        # Half of a character may take more tokens than the whole, and rows have a fixed room.
        if not cut or len(tokens) > len(whole.tokens):
            return whole
        return replace(whole, tokens=tokens, prompt_length=len(tokens))

    def _prompt(self, row: int, explanation: str) -> str:
        sidecar = self.samples.sidecar
        if sidecar.layers:
            sidecar = sidecar.at(self.samples.activations.value(LAYER, row))
        return ar_prompt(explanation, sidecar)

    def _explanation(self, row: int) -> str | None:
        fields = self.samples.activations.fields(row)
        before, _, after = self._prompt(row, "\0").partition("\0")
        prompt = fields.get("prompt")
        if isinstance(prompt, str) and prompt.startswith(before) and prompt.endswith(after):
            return prompt.removeprefix(before).removesuffix(after)
        response = fields.get("response")
        return unwrap_explanation(response) if isinstance(response, str) else None
