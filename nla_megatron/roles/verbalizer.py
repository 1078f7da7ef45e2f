"""From vectors to words, in this process."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from nla_megatron.data.precedence import Overrides
from nla_megatron.data.vectors import as_rows
from nla_megatron.generation.contract import match_sites
from nla_megatron.generation.encoder_decoder.batch_generator import EncoderDecoderGenerator
from nla_megatron.generation.generator import Generator, check_generates, load_generator
from nla_megatron.generation.requests import Decoding, Request
from nla_megatron.injection.plan import Mode
from nla_megatron.prompts.markers import Prompt, encode_prompt, settle_marker
from nla_megatron.prompts.templates import (
    Explanation,
    av_prompt,
    without_broken_tag,
    without_outer_tags,
)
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
        adapter_base: The model under a LoRA adapter, where the one that it records is missing.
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
        adapter_base: str | Path | None = None,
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
        )
        layout = Layout(
            tensor_model_parallel_size=tensor_model_parallel_size,
            pipeline_model_parallel_size=pipeline_model_parallel_size,
            expert_model_parallel_size=expert_model_parallel_size,
            sequence_parallel=sequence_parallel,
            transformer_impl=transformer_impl,
            dtype=dtype,
        )
        source = open_model(model, adapter_base)
        check_generates(source)
        self._width, self._tokenizer = source.architecture.width, source.tokenizer
        self._sidecar = settle_marker(overrides, source.sidecar, self._tokenizer, width=self._width)
        super().__init__(load_generator(source, layout, self._sidecar))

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
        explanations = self.explain_with_status(
            vectors, temperature=temperature, top_p=top_p, max_new_tokens=max_new_tokens, seed=seed
        )
        return [explanation.text for explanation in explanations]

    def explain_with_status(
        self,
        vectors: Any,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
    ) -> list[Explanation]:
        """Like `explain`. Each result has a `text`, and a `status`: complete, cut_off or empty."""
        ids = encode_prompt(self._tokenizer, av_prompt(self._sidecar), self._sidecar)
        requests = [Request(ids, row[None]) for row in as_rows(vectors, self._width)]
        answers = self._answer(requests, temperature, top_p, max_new_tokens, seed)
        return [Explanation.of(answer, ended=ended) for answer, ended in answers]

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
        ids = encode_prompt(self._tokenizer, prompt, self._sidecar)
        rows = as_rows(() if vectors is None else vectors, self._width)
        match_sites(ids, self._sidecar, len(rows), tokenizer=self._tokenizer)
        requests = [Request(ids, rows)]
        [(answer, ended)] = self._answer(requests, temperature, top_p, max_new_tokens, seed)
        return without_outer_tags(answer if ended else without_broken_tag(answer))

    def _answer(
        self,
        requests: list[Request],
        temperature: float,
        top_p: float,
        limit: int,
        seed: int | None,
    ) -> list[tuple[str, bool]]:
        """Return each answer, and whether the model ended it."""
        decoding = Decoding(temperature=temperature, top_p=top_p, max_new_tokens=limit, seed=seed)
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        completions = self._loaded.generate(requests, decoding)
        return [(decode(c.answer_ids), c.finish_reason == "stop") for c in completions]
