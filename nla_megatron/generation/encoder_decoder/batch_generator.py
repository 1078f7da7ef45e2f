"""From prompts and their vectors to new tokens, for a model whose source holds the marker."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nla_megatron.compat.devices import device
from nla_megatron.compat.types import Model
from nla_megatron.console import progress
from nla_megatron.errors import InjectionError, InputError
from nla_megatron.generation.encoder_decoder.decoder_cache import FIRST_CAPACITY, Cache
from nla_megatron.generation.requests import Completion, Decoding, Progress, Request, seed_of
from nla_megatron.injection.plan import Plan, rescale
from nla_megatron.injection.sites import prompt_sites
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.injector import sidecar_of
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import use_layout
from nla_megatron.sampling.api import sample_requests
from nla_megatron.weights.model_source import ModelSource

MAX_ROWS, MAX_SOURCE_TOKENS = 64, 16384
"""The limits of one batch, which bound its memory."""

_ALIGNMENT = 16  # torch copies an attention mask of any other length, in every layer


def check_encoder_decoder(source: ModelSource, layout: Layout) -> None:
    if source.architecture.traits.start_token_id is None:
        raise InputError(
            f"{source.name} is not an encoder-decoder that came from Hugging Face, so nothing "
            "says which tokens start and end its answers."
        )
    if layout.params_dtype == torch.float16:
        raise InputError("T5's activations overflow under --fp16. Use --bf16 or --nla-fp32.")


class EncoderDecoderGenerator:
    """`Generator`'s like for a T5. Every rank makes the same calls and gets all results."""

    def __init__(self, model: Model, architecture: Architecture) -> None:
        traits = architecture.traits
        assert traits.start_token_id is not None
        self.model, self._architecture, self._sidecar = model, architecture, sidecar_of(model)
        self._start, self._ends = traits.start_token_id, traits.end_token_ids or []

    def generate(
        self, requests: Sequence[Request], decoding: Decoding, *, samples: int = 1
    ) -> list[Completion]:
        """Return `samples` answers to each request in turn, which share its encoder's work."""
        if samples < 1:
            raise InputError(f"samples must be 1 or more, not {samples}.")
        use_layout(self.model.config)
        prompts, none = [r.ids for r in requests], np.empty((0, self._architecture.width), "f")
        vectors = [torch.tensor(none if r.vectors is None else r.vectors) for r in requests]
        sites = [self._sites(i, *pair) for i, pair in enumerate(zip(prompts, vectors, strict=True))]
        first_seed = self._agree_on(decoding.seed)
        starts = [
            first_seed + i * samples if r.seed is None else r.seed for i, r in enumerate(requests)
        ]

        replicas = self.model.pg_collection.dp
        longest_first = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
        mine = longest_first[replicas.rank() :: replicas.size()]
        answers: dict[int, Completion] = {}
        with progress("Generating", len(mine) * samples, "answers") as bar:
            for batch in _batches(mine, prompts, samples):
                memory = self._prepare([(prompts[i], sites[i], vectors[i]) for i in batch])
                capacity = min(_aligned(decoding.max_new_tokens or 1), FIRST_CAPACITY)
                cache = Cache.empty(self.model, memory, samples=samples, capacity=capacity)
                rows = [i * samples + sample for i in batch for sample in range(samples)]
                own = [seed_of(starts[i], sample) for i in batch for sample in range(samples)]
                seeds = torch.tensor(own, device=device())
                answers |= zip(rows, self._answer(cache, seeds, decoding), strict=True)
                del memory, cache  # before the next batch allocates its own
                bar.update(len(rows))
        if replicas.size() > 1:
            shares: list[Any] = [None] * replicas.size()
            dist.all_gather_object(shares, answers, replicas)
            answers = {row: answer for share in shares for row, answer in share.items()}
        return [answers[row] for row in range(len(answers))]

    def stream(
        self, requests: Sequence[Request], decoding: Decoding
    ) -> Iterator[dict[int, Progress]]:
        """`Generator.stream`, in one turn."""
        return iter([dict(enumerate(self.generate(requests, decoding)))])

    def _sites(self, index: int, prompt: Sequence[int], vectors: Tensor) -> list[int]:
        """Check one request, and return where its vectors go."""
        width, vocab_size = self._architecture.width, self._architecture.vocab_size
        if not prompt or min(prompt) < 0 or max(prompt) >= vocab_size:
            raise InputError(f"prompt {index} must hold token ids, from 0 to {vocab_size - 1}.")
        if vectors.ndim != 2 or vectors.shape[1] != width:
            raise InputError(
                f"prompt {index}'s vectors must be [sites, {width}], not {list(vectors.shape)}."
            )
        if not vectors.isfinite().all():
            raise InputError(f"prompt {index}'s vectors hold NaN or infinity.")
        marker = self._sidecar.marker if self._sidecar else None
        if len(vectors) and marker is None:
            raise InputError("vectors need a marker. Name a sidecar with one in --nla-sidecar.")
        sites = prompt_sites(prompt, marker) if marker else []
        if len(sites) != len(vectors):
            raise InjectionError(
                f"prompt {index} has {len(sites)} site(s) but {len(vectors)} vector(s). Write one "
                "marker a vector, between the same neighbours as in the sidecar's template."
            )
        return sites

    def _agree_on(self, seed: int | None) -> int:
        shared = [secrets.randbits(62) if seed is None else int(seed)]
        if (group := self.model.pg_collection.tp).size() > 1:
            dist.broadcast_object_list(shared, group=group, group_src=0)
        return shared[0]

    def _prepare(self, requests: list[tuple[Sequence[int], list[int], Tensor]]) -> Any:
        from nla_megatron.generation.encoder_decoder.cached_decoding import prepare

        prompts, sites, vectors = zip(*requests, strict=True)
        tokens = pad_sequence([torch.tensor(p) for p in prompts], True, padding_value=-1)
        extra = _aligned(tokens.shape[1]) - tokens.shape[1]
        tokens = torch.nn.functional.pad(tokens, (0, extra), value=-1).to(device())
        plan = None
        if self._sidecar is not None and any(sites):
            mask = torch.zeros(tokens.shape, dtype=torch.bool)
            for row, positions in zip(mask, sites, strict=True):
                row[positions] = True
            raw = torch.cat([part.to(device(), torch.float32) for part in vectors])
            plan = Plan.from_sites(mask.to(device()), rescale(raw, self._sidecar.injection_scale))
        return prepare(self.model, tokens.clamp(min=0), tokens < 0, plan)

    def _answer(self, cache: Cache, seeds: Tensor, decoding: Decoding) -> list[Completion]:
        """Stop soon after every row has given an end token."""
        from nla_megatron.generation.encoder_decoder.stepper import Stepper

        limit, size = decoding.max_new_tokens, self._architecture.vocab_size
        filters = decoding.filters
        latest = torch.zeros(len(seeds), 1, device=device())  # where a CUDA graph writes them

        def pick(logits: Tensor, positions: Tensor) -> Tensor:
            drawn = sample_requests(
                logits, seeds=seeds, positions=positions, vocab_size=size, **filters
            )
            if decoding.log_probs:
                latest.copy_(logits[:, :size].float().log_softmax(-1).gather(1, drawn[:, None]))
            return drawn

        step = Stepper(cache, torch.full_like(seeds, self._start), pick)
        ends, tokens, log_probs = (
            seeds.new_tensor(self._ends),
            [seeds[:, None][:, :0]],
            [latest[:, :0]],
        )
        stride = 8 if seeds.is_cuda else 1  # looking at the tokens waits for the GPU
        while cache.length < limit and not torch.isin(torch.cat(tokens, 1), ends).any(1).all():
            for _ in range(min(stride, limit - cache.length)):
                tokens.append(step()[:, None])
                if decoding.log_probs:
                    log_probs.append(latest.clone())
        rows = zip(torch.cat(tokens, 1).tolist(), torch.cat(log_probs, 1).tolist(), strict=True)
        return [
            self._completion(ids, values if decoding.log_probs else None) for ids, values in rows
        ]

    def _completion(self, ids: list[int], log_probs: list[float] | None) -> Completion:
        end = next((at + 1 for at, token in enumerate(ids) if token in self._ends), None)
        return Completion(ids[:end], log_probs and log_probs[:end], "stop" if end else "length")


def _batches(
    order: list[int], prompts: Sequence[Sequence[int]], samples: int
) -> Iterator[list[int]]:
    """Cut `order`, the indices of ever shorter prompts, into batches with little padding."""
    while order:
        size = max(1, min(MAX_ROWS // samples, MAX_SOURCE_TOKENS // len(prompts[order[0]])))
        yield order[:size]
        del order[:size]


def _aligned(length: int) -> int:
    return length + -length % _ALIGNMENT
