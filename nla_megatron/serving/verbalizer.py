"""Explaining vectors in this process, with no server."""

from argparse import Namespace
from pathlib import Path
from typing import Any, Self

import torch

from nla_megatron.errors import InputError
from nla_megatron.formats.prompts import av_prompt, encode_prompt, unwrap_explanation
from nla_megatron.injection.plan import Mode
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.settings import sidecar_from_flags
from nla_megatron.runtime.source import open_model
from nla_megatron.serving.engine import EngineOptions
from nla_megatron.serving.offline import load_generator
from nla_megatron.serving.settings import serving_sidecar
from nla_megatron.serving.vectors import as_rows


class Verbalizer:
    """A model that describes activation vectors, loaded into Megatron's inference engine.

    Under torchrun, every rank builds one and makes the same calls, and each gets all results.

    Args:
        model: A Hugging Face name or folder, or a Megatron checkpoint.
        sidecar: The path of a sidecar that beats the model's own.
        mode: `"replace"` or `"add"`. Beats both sidecars.
        injection_scale: A number, `"sqrt_d_model"` or `"raw"`. Beats both sidecars.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        sidecar: str | Path | None = None,
        mode: Mode | None = None,
        injection_scale: float | str | None = None,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        sequence_parallel: bool = False,
    ) -> None:
        if mode not in (None, "replace", "add"):
            raise InputError(f"mode must be 'replace' or 'add', not {mode!r}.")
        layout = Layout(
            tensor_model_parallel_size=tensor_model_parallel_size,
            pipeline_model_parallel_size=pipeline_model_parallel_size,
            sequence_parallel=sequence_parallel,
        )
        flags = Namespace(nla_sidecar=sidecar, nla_mode=mode, nla_injection_scale=injection_scale)
        self._load(model, layout, flags)

    @classmethod
    def from_args(cls, model: str | Path, args: Namespace) -> Self:
        """For commands that used `Layout.add_arguments` and `add_sidecar_arguments`. Private."""
        verbalizer = cls.__new__(cls)
        verbalizer._load(model, Layout.from_args(args), args)
        return verbalizer

    def _load(self, model: str | Path, layout: Layout, args: Namespace) -> None:
        source = open_model(model)
        self._width, self._tokenizer = source.architecture.width, source.tokenizer
        flags = sidecar_from_flags(args, self._width)
        sidecar = serving_sidecar(flags, source.sidecar, self._tokenizer, width=self._width)
        self._prompt = encode_prompt(self._tokenizer, av_prompt(sidecar), sidecar)
        self._generator = load_generator(source, layout, sidecar, EngineOptions())

    def explain(
        self,
        vectors: Any,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
    ) -> list[str]:
        """Return one explanation, without its tags, for each raw vector.

        Args:
            vectors: `[N, d]`, or one vector `[d]`: an array, a tensor or lists.
            temperature: 0 is greedy.
            seed: Vector `i` draws from `seed + i` alone, whatever else is in the batch.

        Raises:
            InputError: A vector has the wrong width or is not finite, or a setting is out of range.
        """
        rows = torch.tensor(as_rows(vectors, self._width))
        answers = self._generator.generate(
            [self._prompt] * len(rows),
            list(rows[:, None]),
            temperature=temperature,
            top_k=0,
            top_p=top_p,
            max_new_tokens=max_new_tokens,
            seed=seed,
        )
        texts = (self._tokenizer.decode(ids, skip_special_tokens=True) for ids in answers)
        return [unwrap_explanation(text) for text in texts]
