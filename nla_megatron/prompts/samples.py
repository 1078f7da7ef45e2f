"""Rows as a model takes them: tokens, sites and vectors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nla_megatron.data.activations import Activations
from nla_megatron.data.bad_rows import report_bad_rows
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.prompts.markers import check_tokenizer, complete_sidecar
from nla_megatron.prompts.token_table import TokenTable
from nla_megatron.prompts.tokenizing import Tokenizer


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    """The prompt, the response and the end-of-turn token. For the reconstructor, its prompt."""
    prompt_length: int
    sites: list[int]
    """Where the vectors go. Only the prompt has sites, and the reconstructor's has none."""
    vectors: np.ndarray
    """Raw float32 `[k, d]`: one for each site, or the reconstructor's target."""


class Samples:
    """The samples of a data file for `sidecar.role`, in any order. Safe to fork and to pickle.

    With `responses=False` the tokens stop where the answer would start, for generation.
    """

    def __init__(
        self,
        activations: Activations,
        tokenizer: Tokenizer,
        sidecar: Sidecar,
        *,
        responses: bool = True,
    ) -> None:
        self.activations, self.tokenizer, self.responses = activations, tokenizer, responses
        check_tokenizer(tokenizer, sidecar)
        self.sidecar = sidecar if sidecar.role == "ar" else complete_sidecar(tokenizer, sidecar)
        self._table = TokenTable(activations, tokenizer, self.sidecar, responses)

    def __len__(self) -> int:
        return len(self.activations)

    def __iter__(self) -> Iterator[Sample]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, row: int) -> Sample:
        """Raises `InputError` for a bad row, naming the file, the row and the cause."""
        row = range(len(self))[row]
        vectors = self.activations.vectors(row, width=self.sidecar.d_model)
        length, prompt_length = self._table.shapes[row].tolist()
        record = self._table.records[row]
        if not length:
            raise self.activations.error(row, record.decode())
        numbers = np.frombuffer(record, np.int32).tolist()
        return Sample(numbers[:length], prompt_length, numbers[length:], vectors)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_table"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._table = TokenTable(self.activations, self.tokenizer, self.sidecar, self.responses)

    def lengths(self) -> np.ndarray:
        """Return each row's number of tokens: 0 where it could not be tokenized."""
        return self._table.shapes[:, 0].astype(np.int64)


def check_samples(samples: Samples, *, max_length: int | None = None) -> None:
    """Raise one `InputError` that names the first bad rows and their causes, if there are any."""
    data, lengths = samples.activations, samples.lengths()
    bad = data.has_bad_vectors(width=samples.sidecar.d_model) | (lengths == 0)
    if max_length is not None:
        bad |= lengths > max_length

    def fail(row: int) -> None:
        raise data.error(
            row,
            f"it has {len(samples[row].tokens)} tokens, over the limit of {max_length}. Nothing is "
            f"truncated: shorten it, or raise --seq-length to {lengths.max()}, the longest row.",
        )

    report_bad_rows(data, bad, fail)
