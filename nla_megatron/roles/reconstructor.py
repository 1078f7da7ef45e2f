"""From words back to vectors, which scores the words."""

import math
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, Unpack, cast

import torch
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.console import progress
from nla_megatron.data.precedence import Overrides, merge_sidecars
from nla_megatron.data.textfiles import is_unicode
from nla_megatron.data.vectors import as_rows
from nla_megatron.errors import InputError
from nla_megatron.models.forward import values_at
from nla_megatron.prompts.markers import check_ar_suffix, check_tokenizer
from nla_megatron.prompts.templates import ar_prompt, unwrap_explanation, whitespace_sign
from nla_megatron.prompts.tokenizing import encode_texts
from nla_megatron.roles.metrics import Scores, Tally
from nla_megatron.roles.role import Role
from nla_megatron.runtime.layout import Layout, LayoutOptions
from nla_megatron.runtime.ranks import use_layout
from nla_megatron.runtime.replicas import copies, share_out
from nla_megatron.weights.hugging_face_folder import VALUE_HEAD_FILE
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import ModelSource, open_model

JOB_ROWS = 256
"""The most that one copy of the model takes at a time."""


class Reconstructor(Role[Model]):
    """A model that turns an explanation back into the vector that it describes.

    Under torchrun, every rank builds one and makes the same calls, and each gets all results.

    Args:
        model: A Hugging Face name or folder, a Megatron checkpoint or a LoRA adapter, with a value
            head.
        sidecar: The path of a sidecar that beats the model's own.
        adapter_base: The model under a LoRA adapter, where the one that it records is missing.
        fp8: Quantize it, as for `Verbalizer`.
        layout: `dtype`, and Megatron's flags for parallelism, as for `Verbalizer`.
    """

    def __init__(
        self,
        model: str | Path | ModelSource,
        *,
        sidecar: str | Path | None = None,
        adapter_base: str | Path | None = None,
        fp8: bool = False,
        **layout: Unpack[LayoutOptions],
    ) -> None:
        source = open_model(model, adapter_base, fp8=fp8)
        self._reader, self._width = Reader(source, sidecar), source.architecture.width
        super().__init__(load_model(source, Layout(**layout)))

    def reconstruct(
        self,
        explanations: str | Sequence[str],
        *,
        as_prompts: bool = False,
        layer: int | None = None,
    ) -> Tensor:
        """Return `[N, d]` in float32 on CPU. Training teaches the direction, not the length.

        Args:
            explanations: With or without their tags. An empty one is read like any other.
            as_prompts: They are already in the reconstructor's template, as in `ar_sft` data.
            layer: The block whose vectors are wanted, for a pair that reads several.

        Raises:
            InputError: An explanation is not text, or is longer than the model reads.
        """
        model = self._loaded
        layer = None if as_prompts else self._reader.sidecar.at(layer).extract_layer
        texts = _listed(explanations)
        sequences = self._reader.encode_all(texts, [layer] * len(texts), are_prompts=as_prompts)
        for index, ids in enumerate(sequences):
            if isinstance(ids, InputError):
                raise InputError(f"explanation {index}: {ids}")
        return reconstructions(model, cast("list[list[int]]", sequences))

    def score(
        self, explanations: str | Sequence[str], vectors: Any, *, layer: int | None = None
    ) -> Scores:
        """Return how well each explanation recovers its vector.

        Args:
            vectors: One raw vector for each, `[N, d]`: an array, a tensor or lists.
            layer: The block that they are from, for a pair that reads several.

        Raises:
            InputError: As for `reconstruct`, or the vectors do not fit the model or the texts.
        """
        texts, targets = _listed(explanations), torch.tensor(as_rows(vectors, self._width))
        if not 0 < len(texts) == len(targets):
            raise InputError(
                f"there are {len(texts)} explanation(s) and {len(targets)} vector(s). Give one "
                "vector for each, and at least one."
            )
        tally = Tally(self._reader.norm)
        tally.add(self.reconstruct(texts, layer=layer), targets)
        return tally.scores()


class Reader:
    """How a reconstructor reads and is scored, which needs none of its weights."""

    def __init__(self, source: ModelSource, sidecar: str | Path | None = None) -> None:
        if not source.architecture.has_value_head:
            raise InputError(
                f"{source.name} is not a reconstructor: it has no value head. Name a checkpoint "
                f"of `train --nla-role ar`, or a folder that holds {VALUE_HEAD_FILE}."
            )
        width, overrides = source.architecture.width, Overrides(sidecar=sidecar, role="ar")
        self._source, self.sidecar = source, merge_sidecars(overrides, source.sidecar, width=width)
        check_tokenizer(source.tokenizer, self.sidecar)
        self.template = self.sidecar.ar_template
        self.norm = None if self.sidecar.mse_is_raw else self.sidecar.mse_scale or math.sqrt(width)

    def encode(
        self, text: Any, *, is_prompt: bool = False, name: str = "it", layer: int | None = None
    ) -> list[int]:
        [ids] = self._tokenize([self._prompt(text, is_prompt, layer, name)])
        return self._checked(ids)

    def encode_all(
        self, texts: Sequence[Any], layers: Sequence[int | None], *, are_prompts: bool = False
    ) -> list[list[int] | InputError]:
        """`encode` each in one call of the tokenizer. An error stands in for its text's ids."""
        pairs = zip(texts, layers, strict=True)
        prompts = [_or_error(self._prompt, text, are_prompts, layer) for text, layer in pairs]
        found = iter(self._tokenize([prompt for prompt in prompts if isinstance(prompt, str)]))
        return [_or_error(self._checked, next(found)) if isinstance(p, str) else p for p in prompts]

    def as_label(self, quote: str) -> str:
        """Spell final white space as the training labels did. `encode` would drop it."""
        return quote.rstrip() + whitespace_sign(quote) if self.sidecar.shows_whitespace else quote

    def _prompt(self, text: Any, is_prompt: bool, layer: int | None, name: str = "it") -> str:
        # A verbalizer may well say nothing, so an empty explanation is read.
        if not isinstance(text, str) or not is_unicode(text) or (is_prompt and not text):
            raise InputError(f"{name} must be text, not {text!r:.40}. Mend or drop the row.")
        return text if is_prompt else ar_prompt(unwrap_explanation(text), self.sidecar.at(layer))

    def _tokenize(self, prompts: list[str]) -> list[list[int]]:
        special = self.sidecar.adds_special_tokens
        return encode_texts(self._source.tokenizer, prompts, special=special)

    def _checked(self, ids: list[int]) -> list[int]:
        if len(ids) > (limit := self._source.architecture.positions):
            raise InputError(
                f"the reconstructor's prompt has {len(ids)} tokens, and it reads at most {limit}. "
                "Shorten the explanation."
            )
        check_ar_suffix(self._source.tokenizer, ids, self.sidecar)
        return ids


def reconstructions(model: Model, prompts: Sequence[list[int]]) -> Tensor:
    """Return `[N, d]` on every rank. The model's copies share the work."""

    def predict(job: Sequence[list[int]]) -> Tensor:
        return values_at(model, job, [[len(ids) - 1] for ids in job])

    use_layout(model.config)
    size = min(JOB_ROWS, math.ceil(len(prompts) / copies().size())) or 1
    parts = [torch.empty(0, model.config.hidden_size)]
    with progress("Reconstructing", len(prompts), "rows") as bar:
        for part in share_out(predict, batched(prompts, size)):
            parts.append(part)
            bar.update(len(part))
    return torch.cat(parts)


def _or_error[Result](work: Callable[..., Result], *arguments: Any) -> Result | InputError:
    try:
        return work(*arguments)
    except InputError as error:
        return error


def _listed(explanations: str | Sequence[str]) -> list[str]:
    return [explanations] if isinstance(explanations, str) else list(explanations)
