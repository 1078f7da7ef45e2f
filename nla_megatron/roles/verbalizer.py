"""From vectors to words, in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nla_megatron.data.precedence import Overrides
from nla_megatron.data.vectors import as_rows
from nla_megatron.errors import InputError
from nla_megatron.generation.contract import match_sites
from nla_megatron.generation.encoder_decoder.batch_generator import EncoderDecoderGenerator
from nla_megatron.generation.generator import Generator, check_generates, load_generator
from nla_megatron.generation.requests import Decoding, Request, seed_of
from nla_megatron.injection.plan import Mode
from nla_megatron.prompts.markers import Prompt, encode_prompt, settle_marker
from nla_megatron.prompts.templates import (
    Explanation,
    av_prompt,
    without_broken_tag,
    without_outer_tags,
)
from nla_megatron.roles.drafts import Draft, Reader
from nla_megatron.roles.role import Role
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.model_source import ModelSource, open_model


class Verbalizer(Role[Generator | EncoderDecoderGenerator]):
    """A model that describes activation vectors, loaded into Megatron's inference engine.

    Under torchrun, every rank builds one and makes the same calls, and each gets all results.

    Args:
        model: A Hugging Face name or folder, a Megatron checkpoint or a LoRA adapter.
        sidecar: The path of a sidecar that beats the model's own.
        mode: `"replace"` or `"add"`. Beats both sidecars, as the next two do.
        inject_layer: The block, from 0, on whose output add mode writes.
        injection_scale: A number, `"sqrt_d_model"` or `"raw"`.
        oracle: Inject and prompt as activation oracles do, which have no sidecar.
        extract_layer: The block that the vectors are from, which an oracle's prompt names.
        adapter_base: The model under a LoRA adapter, where the one that it records is missing.
        fp8: Quantize the blocks' linear layers. That halves their memory, and changes answers.
        dtype: By default bf16 on a GPU, and fp32 on CPU. The others are Megatron's flags.
    """

    def __init__(
        self,
        model: str | Path | ModelSource,
        *,
        sidecar: str | Path | None = None,
        mode: Mode | None = None,
        inject_layer: int | None = None,
        injection_scale: float | str | None = None,
        oracle: bool = False,
        extract_layer: int | None = None,
        adapter_base: str | Path | None = None,
        fp8: bool = False,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        expert_model_parallel_size: int = 1,
        sequence_parallel: bool = False,
        transformer_impl: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        overrides = Overrides(
            sidecar=sidecar,
            mode=mode,
            inject_layer=inject_layer,
            injection_scale=injection_scale,
            oracle=oracle,
            extract_layer=extract_layer,
        )
        layout = Layout(
            tensor_model_parallel_size=tensor_model_parallel_size,
            pipeline_model_parallel_size=pipeline_model_parallel_size,
            expert_model_parallel_size=expert_model_parallel_size,
            sequence_parallel=sequence_parallel,
            transformer_impl=transformer_impl,
            dtype=dtype,
        )
        source = open_model(model, adapter_base, fp8=fp8)
        check_generates(source)
        self._width, self._tokenizer = source.architecture.width, source.tokenizer
        self._sidecar = settle_marker(overrides, source.sidecar, self._tokenizer, width=self._width)
        self._decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        super().__init__(load_generator(source, layout, self._sidecar))

    def explain(
        self,
        vectors: Any,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | Sequence[int] | None = None,
        layer: int | None = None,
    ) -> list[str]:
        """Return one explanation, without its tags, for each raw vector.

        Args:
            vectors: `[N, d]`, or one vector `[d]`: an array, a tensor or lists.
            temperature: 0 is greedy.
            seed: Vector `i` draws from `seed + i` alone, whatever else is in the batch. Or give
                a seed for each vector.
            layer: The block that the vectors are from, for a pair that reads several.

        Raises:
            InputError: A vector has the wrong width or is not finite, or a setting is out of range.
        """
        explanations = self.explain_with_status(
            vectors,
            temperature=temperature,
            top_p=top_p,
            max_new_tokens=max_new_tokens,
            seed=seed,
            layer=layer,
        )
        return [explanation.text for explanation in explanations]

    def explain_with_status(
        self,
        vectors: Any,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | Sequence[int] | None = None,
        layer: int | None = None,
    ) -> list[Explanation]:
        """Like `explain`. Each result has a `text`, and a `status`: complete, cut_off or empty."""
        decoding = Decoding(temperature=temperature, top_p=top_p, max_new_tokens=max_new_tokens)
        requests = self._to_explain(vectors, layer)
        if seed is not None:
            requests = [
                replace(r, seed=own)
                for r, own in zip(requests, _seeds(seed, len(requests)), strict=True)
            ]
        return self._answer(requests, decoding, _as_explanation)

    def ask(
        self,
        prompt: Prompt,
        vectors: Any = (),
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
    ) -> str:
        """Return the answer to any prompt, in which each `<INJECT>` takes the next raw vector.

        Args:
            prompt: A user's turn, or a chat: a list of `{"role": ..., "content": ...}`. Each
                `<INJECT>`, or run of them, needs the text around it that it had in training.
            vectors: As for `explain`. The other arguments are too.

        Raises:
            InputError: As for `explain`, or the markers and the vectors do not match.
        """
        decoding = Decoding(
            temperature=temperature, top_p=top_p, max_new_tokens=max_new_tokens, seed=seed
        )
        return self._answer(self._to_ask(prompt, vectors), decoding, _as_answer)[0].text

    def stream(
        self,
        vectors: Any = (),
        *,
        prompt: Prompt | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
        layer: int | Sequence[int] | None = None,
    ) -> Iterator[list[Draft]]:
        """`explain`, or with a `prompt` `ask`, as the words come.

        Each item lists the answers that are under way or have just ended. Each has an `index`, its
        `text` so far, and a `status` that is `writing` until its last appearance. Between items,
        any role may be called, and open streams share one batch. To stop, drop the iterator.
        `layer` may list each vector's.
        """
        decoding = Decoding(
            temperature=temperature, top_p=top_p, max_new_tokens=max_new_tokens, seed=seed
        )
        if prompt is None:
            requests, read = self._to_explain(vectors, layer), _as_explanation
        else:
            requests, read = self._to_ask(prompt, vectors), _as_answer
        return (
            [Draft(index, progress, self._decode, read) for index, progress in turn.items()]
            for turn in self._loaded.stream(requests, decoding)
        )

    def _to_explain(self, vectors: Any, layer: Any = None) -> list[Request]:
        rows, sidecar = as_rows(vectors, self._width), self._sidecar
        layers = list(layer) if np.ndim(layer) else [layer] * len(rows)
        if len(layers) != len(rows):
            raise InputError(f"there are {len(rows)} vector(s) and {len(layers)} layer(s).")
        prompts = {
            block: encode_prompt(self._tokenizer, av_prompt(sidecar.at(block)), sidecar)
            for block in set(layers)
        }
        return [Request(prompts[block], row[None]) for block, row in zip(layers, rows, strict=True)]

    def _to_ask(self, prompt: Prompt, vectors: Any) -> list[Request]:
        ids = encode_prompt(self._tokenizer, prompt, self._sidecar)
        rows = as_rows(() if vectors is None else vectors, self._width)
        match_sites(ids, self._sidecar, len(rows), tokenizer=self._tokenizer)
        return [Request(ids, rows)]

    def _answer(
        self, requests: list[Request], decoding: Decoding, read: Reader
    ) -> list[Explanation]:
        completions = self._loaded.generate(requests, decoding)
        return [read(self._decode(c.answer_ids), c.finish_reason == "stop") for c in completions]


def _seeds(seed: Any, count: int) -> list[int | None]:
    if not np.ndim(seed):
        return [seed_of(seed, index) for index in range(count)]
    if len(seed) != count:
        raise InputError(f"there are {count} vector(s) and {len(seed)} seed(s). Give one for each.")
    return [seed_of(own, 0) for own in seed]


def _as_explanation(answer: str, ended: bool) -> Explanation:
    return Explanation.of(answer, ended=ended)


def _as_answer(answer: str, ended: bool) -> Explanation:
    if not ended:
        return Explanation(without_outer_tags(without_broken_tag(answer)), "cut_off")
    text = without_outer_tags(answer)
    return Explanation(text, "complete" if text else "empty")
