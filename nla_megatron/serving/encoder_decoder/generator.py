"""From prompts and their vectors to new tokens, for a model whose source holds the marker."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nla_megatron.compat.devices import device
from nla_megatron.errors import InjectionError, InputError
from nla_megatron.formats.sidecar import Sidecar
from nla_megatron.injection.plan import Plan, rescale
from nla_megatron.injection.sites import prompt_sites
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.loading import load_model
from nla_megatron.runtime.source import ModelSource
from nla_megatron.sampling.api import sample_requests
from nla_megatron.serving.contract import check_sampling
from nla_megatron.serving.encoder_decoder.cache import FIRST_CAPACITY, Cache

MAX_ROWS, MAX_SOURCE_TOKENS = 64, 16384
"""The limits of one batch, which bound its memory."""

_ALIGNMENT = 16  # torch copies an attention mask of any other length, in every layer


class EncoderDecoderGenerator:
    """Every rank makes the same calls and gets all results. Replicas share out the work."""

    def __init__(self, source: ModelSource, layout: Layout, sidecar: Sidecar | None) -> None:
        """`sidecar` comes from `settle_injection`. Without one, vectors are refused."""
        flags = source.architecture.flags
        if "nla_start_token_id" not in flags:
            raise InputError(
                f"{source.name} is not an encoder-decoder that came from Hugging Face, so nothing "
                "says which tokens start and end its answers."
            )
        if layout.params_dtype == torch.float16:
            raise InputError("T5's activations overflow under --fp16. Use --bf16 or --nla-fp32.")
        self._architecture, self._sidecar = source.architecture, sidecar
        self._start, self._ends = flags["nla_start_token_id"], flags["nla_end_token_ids"]
        self.model = load_model(source, layout)
        if sidecar is not None:
            from nla_megatron.models.injector import Injector

            assert sidecar.mode is not None
            Injector(self.model, sidecar.mode, sidecar.inject_layer or 0, stack=self.model.encoder)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        vectors: Sequence[Tensor] | None = None,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        max_new_tokens: int,
        seed: int | None = None,
        samples: int = 1,
    ) -> list[list[int]]:
        """Return `samples` answers to each prompt in turn, without their end tokens.

        `vectors` holds each prompt's raw `[sites, d]`. Answer i draws its randomness from
        `seed + i` alone, however the prompts are batched.
        """
        check_sampling(temperature, top_k, top_p, max_new_tokens)
        if samples < 1:
            raise InputError(f"samples must be 1 or more, not {samples}.")
        if vectors is None:
            vectors = [torch.empty(0, self._architecture.width)] * len(prompts)
        if len(vectors) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts, but vectors for {len(vectors)}.")
        sites = [self._sites(i, *pair) for i, pair in enumerate(zip(prompts, vectors, strict=True))]
        first_seed = self._agree_on(seed)
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}

        replicas, answers = self.model.pg_collection.dp, {}
        longest_first = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
        for batch in _batches(longest_first[replicas.rank() :: replicas.size()], prompts, samples):
            memory = self._prepare([(prompts[i], sites[i], vectors[i]) for i in batch])
            capacity = min(_aligned(max_new_tokens or 1), FIRST_CAPACITY)
            cache = Cache.empty(self.model, memory, samples=samples, capacity=capacity)
            rows = [i * samples + sample for i in batch for sample in range(samples)]
            seeds = torch.tensor([(first_seed + row) % 2**63 for row in rows], device=device())
            tokens = self._answer(cache, seeds, sampling, max_new_tokens)
            for row, answer in zip(rows, tokens.tolist(), strict=True):
                answers[row] = list(takewhile(lambda token: token not in self._ends, answer))
            del memory, cache  # before the next batch allocates its own
        shares = [answers] * replicas.size()
        if replicas.size() > 1:
            dist.all_gather_object(shares, answers, replicas)
        return [answer for _, answer in sorted(pair for share in shares for pair in share.items())]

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
        from nla_megatron.serving.encoder_decoder.decoding import prepare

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

    def _answer(self, cache: Cache, seeds: Tensor, sampling: dict[str, Any], limit: int) -> Tensor:
        """Return `[rows, n]`, stopping soon after every row has given an end token."""
        from nla_megatron.serving.encoder_decoder.stepping import Stepper

        def pick(logits: Tensor, positions: Tensor) -> Tensor:
            size = self._architecture.vocab_size
            return sample_requests(
                logits, seeds=seeds, positions=positions, vocab_size=size, **sampling
            )

        step = Stepper(cache, torch.full_like(seeds, self._start), pick)
        ends, tokens = seeds.new_tensor(self._ends), seeds.new_empty(len(seeds), 0)
        stride = 8 if seeds.is_cuda else 1  # looking at the tokens waits for the GPU
        while cache.length < limit and not torch.isin(tokens, ends).any(dim=1).all():
            more = [step()[:, None] for _ in range(min(stride, limit - cache.length))]
            tokens = torch.cat([tokens, *more], dim=1)
        return tokens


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
