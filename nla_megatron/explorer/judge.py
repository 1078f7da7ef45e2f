"""The reconstructor, which remembers its vectors: a view is scored again whenever it grows."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nla_megatron.auditing import identity
from nla_megatron.errors import InputError
from nla_megatron.explorer.protocol import MAX_TOKENS, Claim
from nla_megatron.explorer.recent import Recent
from nla_megatron.explorer.worker import Turns
from nla_megatron.pages.text_page import shades_of
from nla_megatron.results.records import Scoreboard, counts_of, in_words
from nla_megatron.results.vectors import Origin, check_fit, find_outliers
from nla_megatron.roles.metrics import at_norm
from nla_megatron.roles.reconstructor import Reader, Reconstructor
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource

ROWS_A_TURN = 48
"""About one forward pass of explanations, which is how long a click may have to wait."""


class Judge:
    def __init__(self, model: ModelSource, origin: Origin, layout: Layout) -> None:
        self.reader = reader = Reader(model)
        check_fit(origin, model, model.layer)
        self.tokenizer, self.settings = model.tokenizer, identity.of_reconstructor(model, layout)
        self.layers = list(reader.sidecar.layers or [origin.layer])
        self._reconstructor = Reconstructor(model, **vars(layout))
        self._known: Recent[tuple[str, int | None], Tensor] = Recent(2 * MAX_TOKENS)

    def score(
        self, claims: Sequence[Claim], vectors: Tensor, is_first: np.ndarray
    ) -> Turns[dict[str, Any]]:
        """Return the figures that `explain` gives for these rows, and their shades."""
        predictions = torch.empty_like(vectors)
        for layer in dict.fromkeys(claim.layer for claim in claims):
            if layer not in (None, *self.layers):
                raise InputError(f"the reconstructor does not read block {layer}.")
            own = [row for row, claim in enumerate(claims) if claim.layer == layer]
            texts = [claims[row].explanation for row in own]
            predictions[own] = yield from self._reconstruct(texts, layer)
        scores = Scoreboard(self.reader.norm)
        scores.add(predictions, vectors, find_outliers(vectors.norm(dim=1).numpy(), is_first))
        rows = list(scores.rows([vectors]))
        figures, (shades, best) = scores.summary(), shades_of(rows)
        words = in_words(counts_of(claim.status for claim in claims) | figures)
        return {"rows": rows, "shades": shades, "best": best, "figures": figures, "words": words}

    def cosines(self, texts: Sequence[str], vector: Tensor) -> Turns[list[float]]:
        """Return each text's score as an explanation of the one `vector`."""
        predictions = yield from self._reconstruct(texts)
        return torch.cosine_similarity(predictions.double(), vector[None].double()).tolist()

    def shift(self, original: str, edited: str, vector: Tensor) -> Turns[Tensor]:
        """Return what the edit does to the reconstruction, at the length of the true `vector`."""
        both = yield from self._reconstruct([original, edited])
        before, after = at_norm(both, vector.norm().item())
        return (after - before).float()

    def _reconstruct(self, texts: Sequence[str], layer: int | None = None) -> Turns[Tensor]:
        found = {text: v for text in texts if (v := self._known.get((text, layer))) is not None}
        missing = dict.fromkeys(text for text in texts if text not in found)
        # By length, so that a turn's rows make one batch with little padding.
        for turn in batched(sorted(missing, key=len), ROWS_A_TURN):
            vectors = self._reconstructor.reconstruct(turn, layer=layer)
            for text, vector in zip(turn, vectors, strict=True):
                found[text] = vector
                self._known.put((text, layer), vector.clone())  # a view would keep its batch
            yield
        return torch.stack([found[text] for text in texts])
