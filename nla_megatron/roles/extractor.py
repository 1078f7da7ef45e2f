"""From text to activation vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from torch import Tensor

from nla_megatron.data.chats import as_chat
from nla_megatron.data.textfiles import is_unicode
from nla_megatron.errors import InputError
from nla_megatron.models.forward import states_at
from nla_megatron.prompts.markers import Prompt
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.prompts.tokenizing import render_chat
from nla_megatron.roles.role import Role
from nla_megatron.runtime.layout import Layout, LayoutOptions
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import ModelSource, open_model


@dataclass(frozen=True, eq=False)
class Reading:
    """What a model made of a text, for each of its T tokens."""

    tokens: list[str]
    """They join up to the text, but for a BOS. A character of several tokens is in the last."""
    ids: list[int]
    vectors: Tensor
    """`[T, d]`: raw, in float32, on CPU."""


class Extractor(Role[Any]):
    """Blocks 0 to `layer` of a model, whose output at each token is that token's vector.

    Under torchrun, every rank builds one and makes the same calls, and each gets all results.

    Args:
        model: A Hugging Face name or folder, a Megatron checkpoint or a LoRA adapter.
        layer: The block, from 0. The last one is read before the final norm. A list of L blocks
            is read in one pass, and each vector `[d]` is then `[L, d]`.
        adapter_base: The model under a LoRA adapter, where the one that it records is missing.
        layout: `dtype`, and Megatron's flags for parallelism, as for `Verbalizer`.
    """

    def __init__(
        self,
        model: str | Path | ModelSource,
        *,
        layer: int | Sequence[int],
        adapter_base: str | Path | None = None,
        **layout: Unpack[LayoutOptions],
    ) -> None:
        self._source = open_model(model, adapter_base)
        self._tokenizer = self._source.tokenizer
        self._layers, self._is_one = np.atleast_1d(layer).tolist(), np.ndim(layer) == 0
        if not self._layers:
            raise InputError("the list of layers is empty. Name at least one block.")
        for block in self._layers:
            self._source.architecture.up_to(block)
        super().__init__(load_model(self._source, Layout(**layout), up_to=max(self._layers)))

    def extract(self, text: Prompt, *, add_generation_prompt: bool = False) -> Reading:
        """Return the tokens of a text, or of a chat, and the vector at each.

        Args:
            text: A string is read as it is, after the tokenizer's BOS if it has one. A list of
                `{"role": ..., "content": ...}` goes through the model's chat template.
            add_generation_prompt: End a chat with the tokens that start the model's answer.

        Raises:
            InputError: The text is empty or too long, or the model has no template for a chat.
        """
        tokens = tokens_to_read(self._source, text, add_generation_prompt=add_generation_prompt)
        pieces, decode = tokens.pieces(), self._tokenizer.decode
        names = [pieces[at] if at in pieces else decode([i]) for at, i in enumerate(tokens.ids)]
        return Reading(names, tokens.ids, self.vectors_at([tokens.ids], [range(len(names))]))

    def vectors_at(self, ids: Sequence[Any], positions: Sequence[Any]) -> Tensor:
        """Return `[n, d]`: the vectors at chosen positions of many sequences, which are batched.

        Each copy of the model may pass other sequences, so that the copies share a corpus.

        Args:
            ids: Each sequence's token ids: lists, arrays or tensors.
            positions: For each sequence, the positions wanted, from 0.
        """
        if len(ids) != len(positions):
            raise InputError(f"there are {len(ids)} sequences, but positions for {len(positions)}.")
        architecture = self._source.architecture
        sequences = [_indices(row, "token ids", architecture.vocab_size) for row in ids]
        wanted = [
            _indices(row, f"sequence {index}'s positions", min(len(tokens), architecture.positions))
            for index, (row, tokens) in enumerate(zip(positions, sequences, strict=True))
        ]
        vectors = states_at(self._loaded, sequences, wanted, self._layers)
        return vectors[:, 0] if self._is_one else vectors


def tokens_to_read(
    source: ModelSource,
    text: Prompt,
    *,
    add_generation_prompt: bool = False,
    name: str = "the text",
) -> Tokens:
    """Tokenize a text or a chat for `source`, or say why it cannot read it. Needs no weights."""
    tokenizer = source.tokenizer
    if isinstance(text, str):
        if not text.strip() or not is_unicode(text):
            raise InputError(f"{name} is empty, or is not valid UTF-8.")
        tokens = Tokens.of(tokenizer, text)
    else:
        messages = as_chat(text)
        if not tokenizer.chat_template:
            raise InputError(f"{source.name} has no chat template. Give it plain text.")
        chat = render_chat(tokenizer, messages, add_generation_prompt=add_generation_prompt)
        tokens = Tokens.of(tokenizer, chat, special=False)
    if (length := len(tokens.ids)) > (limit := source.architecture.positions):
        raise InputError(
            f"{name} has {length} tokens, and {source.name} reads at most {limit}. Shorten it."
        )
    return tokens


def _indices(values: Any, name: str, limit: int) -> list[int]:
    array = np.asarray(values.tolist() if isinstance(values, Tensor) else values)
    is_whole = array.ndim == 1 and (array.dtype.kind in "iu" or not array.size)
    if not (is_whole and ((array >= 0) & (array < limit)).all()):
        raise InputError(f"{name} must be a list of whole numbers from 0 to {limit - 1}.")
    return array.tolist()
