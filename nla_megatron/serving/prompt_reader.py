"""From a request's text and vectors to a prompt that the engine can take."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from nla_megatron.data.textfiles import is_unicode
from nla_megatron.data.vectors import from_json
from nla_megatron.errors import InputError
from nla_megatron.generation.contract import Contract, match_sites
from nla_megatron.generation.engine_tokenizer import hugging_face_tokenizer
from nla_megatron.generation.requests import as_offload_params
from nla_megatron.prompts.markers import NO_MARKER, marker_text
from nla_megatron.prompts.templates import INJECT
from nla_megatron.serving.request_body import Body

_CHARACTERS_PER_TOKEN = 64
"""More than any real text averages, so that a huge prompt is refused before it is tokenized."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    text: str | None
    offload_params: dict[str, Any] | None = field(repr=False)

    def carrying(self, vectors: np.ndarray) -> Self:
        """Return the same prompt, with as many other vectors."""
        return replace(
            self, offload_params=(self.offload_params or {}) | as_offload_params(vectors)
        )


class PromptReader:
    def __init__(self, contract: Contract, tokenizer: Any) -> None:
        self.contract, self.tokenizer = contract, tokenizer
        self.inner = inner = hugging_face_tokenizer(tokenizer)
        self._marker, sidecar = INJECT, contract.sidecar
        if sidecar is not None and sidecar.marker is not None:
            self._marker = sidecar.injection_char or (
                marker_text(inner, sidecar)
                if inner
                else tokenizer.detokenize([sidecar.marker.token_id])
            )

    def read(self, prompt: Any, body: Body) -> Prompt:
        """Take one prompt of a completion: text, or token ids."""
        if isinstance(prompt, list):
            return self.with_vectors(prompt, 0, body)
        if not isinstance(prompt, str):
            raise InputError("a prompt must be text, or a list of token ids.")
        text = self.mark(self.checked(prompt))
        return self.with_vectors(self.tokenizer.tokenize(text), prompt.count(INJECT), body, text)

    def mark(self, text: str) -> str:
        return text.replace(INJECT, self._marker)

    def checked(self, text: str) -> str:
        """Return `text`, if it is fit to be tokenized."""
        self.check_size(len(text) // _CHARACTERS_PER_TOKEN)
        if not is_unicode(text):
            raise InputError("the prompt is not valid Unicode.")
        return text

    def check_size(self, least_tokens: int) -> None:
        if least_tokens > (limit := self.contract.max_length):
            raise InputError(f"the prompt is far over the maximum context length, {limit} tokens.")

    def with_vectors(
        self,
        ids: list[int],
        placeholders: int,
        body: Body,
        text: str | None = None,
        offload_params: dict[str, Any] | None = None,
    ) -> Prompt:
        """Match the body's vectors to the sites in `ids`. `offload_params` replace its own."""
        sidecar, carried, count = self.contract.sidecar, offload_params or body.offload_params, 0
        if body.nla is not None:
            if sidecar is None or sidecar.d_model is None:
                raise InputError(NO_MARKER)
            vectors = from_json(body.nla.vectors, sidecar.d_model)
            if count := len(vectors):
                carried = (carried or {}) | as_offload_params(vectors)
        self.contract.check_length(ids)
        self.contract.check_ids(ids)
        match_sites(ids, sidecar, count, placeholders=placeholders, tokenizer=self.inner)
        return Prompt(ids, text, carried)
