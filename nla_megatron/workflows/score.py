"""Scoring explanations by the vectors that a reconstructor makes of them."""

import math
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

from torch import Tensor

from nla_megatron.errors import InputError
from nla_megatron.formats import prompts
from nla_megatron.formats.sidecar import Sidecar
from nla_megatron.formats.textfiles import is_unicode
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.loading import load_model
from nla_megatron.runtime.source import VALUE_HEAD_FILE, ModelSource
from nla_megatron.workflows.metrics import Scores
from nla_megatron.workflows.results import JSON_LINES, check_output, write_records
from nla_megatron.workflows.states import progress, share_out, states_at
from nla_megatron.workflows.vectors import FileVectors, Vectors, check_fit

JOB_ROWS = 256


class Reconstructor:
    """Checked against `vectors` when it is made, and in memory only while it scores."""

    def __init__(self, source: ModelSource, vectors: Vectors, flags: Sidecar | None = None) -> None:
        if not source.architecture.has_value_head:
            raise InputError(
                f"{source.name} is not a reconstructor: it has no value head. Name a checkpoint "
                f"of `train --nla-role ar`, or a folder that holds {VALUE_HEAD_FILE}."
            )
        self._source, self._vectors = source, vectors
        self.sidecar = Sidecar(role="ar").over(flags).over(source.sidecar)
        check_fit(vectors, source, source.architecture.blocks - 1)
        prompts.check_tokenizer(source.tokenizer, self.sidecar)

    def encode(self, prompt: str) -> list[int]:
        tokenizer = self._source.tokenizer
        ids = prompts.encode_texts(tokenizer, [prompt])[0]
        if len(ids) > (limit := self._source.architecture.flags["max_position_embeddings"]):
            raise InputError(
                f"the reconstructor's prompt has {len(ids)} tokens, and it reads at most {limit}. "
                "Shorten the explanation."
            )
        prompts.check_ar_suffix(tokenizer, ids, self.sidecar)
        return ids

    def score(self, prompt_of: Callable[[int], str], layout: Layout) -> Scores:
        """Score each vector against the finished prompt of its row."""
        model = load_model(self._source, layout)

        def predict(rows: Sequence[int]) -> Tensor:
            sequences = [self.encode(prompt_of(row)) for row in rows]
            return states_at(model, sequences, [[len(s) - 1] for s in sequences], output="head")

        norm = self.sidecar.mse_scale or math.sqrt(self._source.architecture.width)
        scores = Scores(None if self.sidecar.mse_is_raw else norm)
        jobs = list(batched(range(len(self._vectors)), JOB_ROWS))
        with progress("Scoring", len(self._vectors), "rows") as bar:
            for rows, predictions in zip(jobs, share_out(predict, jobs), strict=True):
                scores.add(predictions, self._vectors.take(rows))
                bar.update(len(rows))
        return scores


def score(
    source: ModelSource, path: str, flags: Sidecar, output: Path | None, layout: Layout
) -> None:
    """Print the summary of a file's scores, and write each row's to `output`."""
    check_output(output, suffixes=JSON_LINES, data=path)
    vectors = FileVectors(path)
    reconstructor = Reconstructor(source, vectors, flags)
    prompt_of = _prompts_in(vectors, reconstructor.sidecar)
    for row in range(len(vectors)):
        try:
            reconstructor.encode(prompt_of(row))
        except InputError as error:
            raise vectors.data.error(row, str(error)) from None

    scores = reconstructor.score(prompt_of, layout)
    if output:
        write_records((vectors.origin(i) | row for i, row in enumerate(scores.rows)), output)
    write_records([scores.summary()], None)


def _prompts_in(vectors: FileVectors, sidecar: Sidecar) -> Callable[[int], str]:
    data = vectors.data
    column = next((c for c in ("explanation", "response", "prompt") if c in data.columns), None)
    first = data.prompt(0)
    if column is None or (
        column == "prompt" and (isinstance(first, list) or prompts.INJECT in str(first))
    ):
        raise InputError(
            f"{data.path} has no explanations: its columns are {', '.join(data.columns)}. Add a "
            "column `explanation`, or have `nla-megatron explain` write them."
        )

    def prompt_of(row: int) -> str:
        text = data.value(column, row)
        # A verbalizer may well say nothing, so an empty explanation is scored.
        if not isinstance(text, str) or not is_unicode(text) or (column == "prompt" and not text):
            raise InputError(f"its {column} must be text, not {text!r:.40}. Mend or drop the row.")
        if column == "prompt":
            return text
        return prompts.ar_prompt(prompts.unwrap_explanation(text), sidecar)

    return prompt_of
