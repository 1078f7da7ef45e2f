"""The reconstructor reads each explanation, the floors that it must beat, and edits of it."""

import random
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from nla_megatron.data.report_file import ModelRecord
from nla_megatron.evaluation.held_out import HeldOut
from nla_megatron.evaluation.wording import (
    first_tokens,
    last_tokens,
    quote_of,
    sentences_of,
    token_spans,
)
from nla_megatron.prompts.tokenizing import Tokenizer
from nla_megatron.results.parts import Parts
from nla_megatron.roles.metrics import at_norm
from nla_megatron.roles.reconstructor import Reader, Reconstructor
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank
from nla_megatron.weights.model_source import ModelSource

READINGS = ("", "token_", "quote_", "text_")
"""The explanation and its three floors, as the prefixes of their columns and figures."""

WRONG_LAYER = "wrong_layer_"
"""The prefix of the text that a reconstructor for several layers reads as another block's."""

_SPARE_TOKENS = 8
"""A text that was cut to fit may tokenize a little longer inside the template."""

type Texts = Mapping[str, str]
"""What is read for one row, by prefix."""


class Reconstructions(TypedDict):
    vectors: Tensor
    """`[n, 4, d]`, in the order of `READINGS`. NaN where a row has no text."""
    errors: list[dict[str, float]]
    """Each row's mean squared errors, by prefix."""


def edits_of(explanation: str, tokenizer: Tokenizer) -> Texts:
    """Return its first 1, 2, 4... tokens, its sentences in another order, and it without each."""
    spans, sentences = token_spans(tokenizer, explanation), sentences_of(explanation)
    cuts = (1 << power for power in range(max(len(spans) - 1, 0).bit_length() + 1))
    edits = {f"first_{cut}_tokens_": first_tokens(explanation, spans, cut) for cut in cuts}
    for number in range(len(sentences)):
        rest = sentences[:number] + sentences[number + 1 :]
        edits[f"without_sentence_{number + 1}_"] = "".join(rest)
    return edits | {"reordered_": _reordered(sentences)}


def is_edit(prefix: str) -> bool:
    return prefix.startswith(("first_", "without_sentence_", "reordered_"))


class Reconstructing:
    """A reconstructor that is checked now, and in memory only during `make`."""

    def __init__(self, source: ModelSource, held_out: HeldOut, layout: Layout) -> None:
        source = source.at_layer(held_out.vectors.layer)
        self.source, self._held_out, self._layout = source, held_out, layout
        self.reader, layer = Reader(source), source.layer
        assert layer is not None
        self.layer, self.wrong_layer = layer, self.reader.sidecar.farthest_layer
        self._room = source.architecture.positions - len(self.reader.encode("")) - _SPARE_TOKENS
        settings = {"template": self.reader.template, "mse_scale": self.reader.norm or "raw"}
        self.model = ModelRecord(
            model=source.lasting_name, checksum=source.checksum, settings=settings
        )

    def floors_of(self, row: int, explanation: str) -> Texts:
        held_out, tokenizer = self._held_out, self.source.tokenizer
        if (text := held_out.text(row)) is None:
            return {}
        token, quote = held_out.token(row, tokenizer), quote_of(tokenizer, text, explanation)
        floors = {"token_": token or "", "quote_": quote, "text_": text}
        return {prefix: self.reader.as_label(floor) for prefix, floor in floors.items()}

    def make(self, texts_of: Callable[[range], list[Texts]], key: Any, output: Path) -> None:
        """Read `texts_of` each slice, which only rank 0 is asked for. `key` tells them apart."""
        model = (self.model.checksum, self.model.settings, self._layout.params_dtype)
        self.parts = Parts[Reconstructions](
            self._held_out.slices, output, ("reconstructions", model, self._held_out.key, key)
        )
        self.parts.make(
            "Reconstructing",
            lambda: Reconstructor(self.source, **vars(self._layout)),
            lambda role, rows: self._read(role, rows, by_first_rank(lambda: texts_of(rows))),
        )

    def _read(self, role: Reconstructor, rows: range, texts: list[Texts]) -> Reconstructions:
        def read(wanted: Iterable[str], layer: int | None) -> dict[str, Tensor]:
            distinct = list(dict.fromkeys(wanted))
            vectors = role.reconstruct(list(map(self._fitted, distinct)), layer=layer)
            return dict(zip(distinct, vectors, strict=True))

        found = read((row[p] for row in texts for p in row if p != WRONG_LAYER), self.layer)
        misled = [row[WRONG_LAYER] for row in texts if WRONG_LAYER in row]
        by_prefix = {WRONG_LAYER: read(misled, self.wrong_layer)} if misled else {}
        norm, targets = self.reader.norm, self._held_out.vectors.take(rows)
        vectors, errors = torch.full((len(rows), len(READINGS), targets.shape[1]), torch.nan), []
        for index, row in enumerate(texts):
            predictions = torch.stack([by_prefix.get(p, found)[text] for p, text in row.items()])
            squares = (at_norm(predictions, norm) - at_norm(targets[index], norm)).square()
            errors.append(dict(zip(row, squares.mean(1).tolist(), strict=True)))
            for place, prefix in enumerate(READINGS):
                if prefix in row:
                    vectors[index, place] = found[row[prefix]]
        return {"vectors": vectors, "errors": errors}

    def _fitted(self, text: str) -> str:
        """Keep the end of a text that is too long, since that is nearest to the vector."""
        if len(text.encode()) <= self._room:
            return text
        return last_tokens(text, token_spans(self.source.tokenizer, text), max(self._room, 0))


def _reordered(sentences: list[str]) -> str:
    """Shuffle them between the spaces and line breaks, into any order but their own."""
    words, draw = [sentence.rstrip() for sentence in sentences], random.Random("".join(sentences))
    order = words
    while order == words and len(set(words)) > 1:
        order = draw.sample(words, len(words))
    gaps = (sentence[len(own) :] for sentence, own in zip(sentences, words, strict=True))
    return "".join(map(str.__add__, order, gaps))
