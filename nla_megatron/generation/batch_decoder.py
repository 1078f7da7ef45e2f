"""Decoding prompts that are all known at the start, with no work on the host for each token.

Megatron's engine spends about half a millisecond on each request, and some more on each of its
tokens, which is longer than a GPU needs for a small model. Here the GPU takes a turn of several
steps by itself. Between turns, the host replaces the rows that have ended.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from itertools import chain, takewhile
from operator import eq
from typing import Any, Self

import numpy as np
import torch

from nla_megatron.compat.devices import device, to_device
from nla_megatron.compat.types import Model
from nla_megatron.errors import InputError
from nla_megatron.generation.cached_model import SPARE_BLOCK, CachedModel
from nla_megatron.generation.contract import Contract
from nla_megatron.generation.engine_options import (
    BLOCK_SIZE,
    EngineOptions,
    cache_room,
    token_bytes,
)
from nla_megatron.generation.requests import Completion, Decoding, Job
from nla_megatron.injection.plan import NO_SITE, Plan, rescale
from nla_megatron.kernels.log_probs import log_probs
from nla_megatron.sampling import sample_requests

STEPS_A_TURN = {"cuda": 8, "cpu": 1}
"""A row that ends in the middle of a turn goes on to its end, and those tokens are dropped."""

ROWS = {"cuda": 1024, "cpu": 128}
"""More rows no longer make the matrix products faster."""


class BatchDecoder:
    @classmethod
    def of(
        cls, model: Model, contract: Contract, ends: Collection[int], options: EngineOptions
    ) -> Self | None:
        """Return None if the model, or one of the options, needs Megatron's engine."""
        if options.config or options.shard_logits:
            return None
        rows = options.max_requests or ROWS[device().type]
        length = contract.max_length + STEPS_A_TURN["cuda"]
        cached = CachedModel.of(model, rows, length, graphs=options.has_graphs(model))
        return cls(cached, contract, ends, options) if cached else None

    def __init__(
        self, cached: CachedModel, contract: Contract, ends: Collection[int], options: EngineOptions
    ) -> None:
        """`ends` are the ids that end an answer."""
        self.cached, self.contract, self.ends, self.options = cached, contract, ends, options
        seed = cached.model.config.inference_sampling_seed + cached.model.pg_collection.dp.rank()
        self.random = torch.Generator(device()).manual_seed(seed)

    @functools.cached_property
    def most_blocks(self) -> int:
        """Settled at the first call, by when a program has loaded its other models."""
        room = self.options.cache_gb * 2**30 if self.options.cache_gb else cache_room()
        return int(room / (token_bytes(self.cached.model) * BLOCK_SIZE))

    @staticmethod
    def takes(job: Job) -> bool:
        """A prompt's last token goes through a decoding step, which injects nothing."""
        return not job.sites or job.sites[-1] < len(job.ids) - 1

    def run(
        self, jobs: Sequence[Job], decoding: Decoding, count: Callable[[], object]
    ) -> list[Completion]:
        """`count` is called once for each job that ends."""
        answers = [Completion([], [] if decoding.log_probs else None, "length")] * len(jobs)
        if wanted := {index: job for index, job in enumerate(jobs) if job.limit}:
            with self.cached.running():
                batch = _Batch(self, wanted, decoding)
                while batch.admit():
                    for index, answer in batch.take_turn():
                        answers[index] = answer
                        count()
        return answers


class _Batch:
    """One call. Each running job has a place: a row of these arrays."""

    def __init__(self, decoder: BatchDecoder, jobs: dict[int, Job], decoding: Decoding) -> None:
        self._decoder, self._model, self._decoding = decoder, decoder.cached, decoding
        self._jobs, self._waiting = jobs, deque(jobs)
        places = min(len(jobs), len(self._model.tokens))
        self._shared = _shared_blocks(jobs.values())
        needs = sorted(map(self._own_blocks, jobs.values()))
        fixed = 1 + self._shared
        if fixed + needs[-1] > decoder.most_blocks:
            raise InputError(
                f"a prompt and its answer need {(self._shared + needs[-1]) * BLOCK_SIZE:,} tokens "
                f"of cache, and there is room for {(decoder.most_blocks - 1) * BLOCK_SIZE:,}. Ask "
                "for fewer new tokens, or give the cache more memory."
            )
        blocks = self._model.reserve(min(fixed + sum(needs[-places:]), decoder.most_blocks))
        self._free = list(range(fixed, blocks))

        self._table = np.full((places, self._shared + needs[-1]), SPARE_BLOCK, np.int32)
        self._table[:, : self._shared] = range(1, fixed)
        self._job = np.full(places, -1)
        self._latest, self._prompt, self._drawn, self._limit, self._seed = np.zeros(
            (5, places), int
        )
        shape = places, max(job.limit for job in jobs.values()) + STEPS_A_TURN[device().type]
        self._tokens, self._scores = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        self._has_begun = False

    def admit(self) -> bool:
        """Start the jobs that fit, and return whether any is running."""
        vacant, new = np.flatnonzero(self._job < 0).tolist(), dict[int, Job]()
        # A pass over prompts reads all the weights, however few they are.
        if 8 * len(vacant) >= len(self._job):
            for place in vacant[: len(self._waiting)]:
                job = self._jobs[self._waiting[0]]
                if (need := self._own_blocks(job)) > len(self._free):
                    break
                self._table[place, self._shared : self._shared + need] = self._free[-need:]
                del self._free[-need:]
                self._job[place], new[place] = self._waiting.popleft(), job
                self._latest[place], self._prompt[place] = job.ids[-1], len(job.ids)
                self._drawn[place], self._limit[place] = 0, job.limit
                self._seed[place] = -1 if job.seed is None else job.seed
        if new:
            self._read_prompts(new)
        return bool((self._job >= 0).any())

    def take_turn(self) -> list[tuple[int, Completion]]:
        """Return the answers that have ended, each with its job's index."""
        places = np.flatnonzero(self._job >= 0)
        room = self._limit[places] - self._drawn[places]
        tokens, scores = self._draw(places, min(STEPS_A_TURN[device().type], int(room.max())))
        steps = np.arange(tokens.shape[1])
        where = places[:, None], self._drawn[places, None] + steps
        self._tokens[where], self._scores[where], self._latest[places] = (
            tokens,
            scores,
            tokens[:, -1],
        )

        is_last = np.isin(tokens, list(self._decoder.ends)) | (steps + 1 >= room[:, None])
        has_ended = is_last.any(1)
        kept = np.where(has_ended, is_last.argmax(1) + 1, len(steps))
        if not np.isfinite(scores[steps < kept[:, None]]).all():
            raise InputError(self._decoder.contract.not_finite)
        self._drawn[places] += kept
        return [self._finish(place) for place in places[has_ended].tolist()]

    def _draw(self, places: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `[r, steps]` tokens, and each one's log-probability or else its logit."""
        model, rows, decoder = self._model, len(places), self._decoder
        positions = self._prompt[places] + self._drawn[places] - 1
        model.set_rows(self._latest[places], positions, self._table[places])
        latest, position = model.tokens[:rows], model.positions[:rows]
        settings: dict[str, Any] = self._decoding.filters | {
            "seeds": to_device(torch.from_numpy(self._seed[places])),
            "positions": position,
            "generator": decoder.random,
            "vocab_size": decoder.contract.vocab_size,
        }
        tokens, scores = [], []
        for _ in range(steps):
            logits = model.next_logits(rows)
            position += 1
            tokens.append(drawn := sample_requests(logits, **settings))
            latest.copy_(drawn)
            scores.append(_scores(logits, drawn, normalised=self._decoding.log_probs))
        return torch.stack(tokens, 1).cpu().numpy(), torch.stack(scores, 1).float().cpu().numpy()

    def _finish(self, place: int) -> tuple[int, Completion]:
        index, count = int(self._job[place]), self._drawn[place]
        own = self._table[place, self._shared :]
        self._free += own[own != SPARE_BLOCK].tolist()
        self._job[place], own[:] = -1, SPARE_BLOCK
        ids = self._tokens[place, :count].tolist()
        found = self._scores[place, :count].tolist() if self._decoding.log_probs else None
        return index, Completion(ids, found, "stop" if ids[-1] in self._decoder.ends else "length")

    def _read_prompts(self, jobs: dict[int, Job]) -> None:
        """Cache all but their last tokens. A job that repeats the one before it takes a copy."""
        originals: list[tuple[int, Job]] = []
        sources, targets = [], []
        for place, job in jobs.items():
            if originals and job.repeats(originals[-1][1]):
                filled = slice(self._shared, math.ceil((len(job.ids) - 1) / BLOCK_SIZE))
                sources.append(self._table[originals[-1][0], filled])
                targets.append(self._table[place, filled])
            else:
                originals.append((place, job))
        starts = np.full(len(originals), self._shared * BLOCK_SIZE)
        starts[0] *= self._has_begun  # the first of all fills the shared blocks
        self._has_begun = True

        places, prompts = zip(*originals, strict=True)
        parts = [job.ids[start:-1] for job, start in zip(prompts, starts.tolist(), strict=True)]
        tokens, counts = np.fromiter(chain(*parts), int), list(map(len, parts))
        offsets = np.cumsum(counts) - counts - starts
        positions = np.arange(len(tokens)) - offsets.repeat(counts)
        sites = [
            offset + at for job, offset in zip(prompts, offsets, strict=True) for at in job.sites
        ]
        vectors = [job.vectors for job in prompts if job.sites]
        slots, rows = np.full(len(tokens), NO_SITE), np.repeat(places, counts)
        slots[sites] = range(len(sites))
        scaled = self._scaled(np.concatenate(vectors)) if vectors else None

        for start in range(0, len(tokens), size := self._decoder.options.step_tokens):
            part = slice(start, start + size)
            here = to_device(torch.from_numpy(slots[None, part]))
            plan = None if scaled is None else Plan(here, scaled)
            self._model.read(tokens[part], positions[part], rows[part], self._table, plan)
        if sources:
            self._model.copy_blocks(np.concatenate(sources), np.concatenate(targets))

    def _scaled(self, vectors: np.ndarray) -> torch.Tensor:
        sidecar = self._decoder.contract.sidecar
        assert sidecar
        return rescale(to_device(torch.from_numpy(vectors)), sidecar.injection_scale)

    def _own_blocks(self, job: Job) -> int:
        return math.ceil((len(job.ids) + job.limit - 1) / BLOCK_SIZE) - self._shared


def _shared_blocks(jobs: Collection[Job]) -> int:
    """Count the whole blocks that all prompts start with, ahead of any site or last token."""
    prompts = [job.ids for job in jobs]
    common = sum(takewhile(bool, map(eq, min(prompts), max(prompts))))  # all others sort between
    free_of_sites = min(job.sites[0] if job.sites else len(job.ids) - 1 for job in jobs)
    return min(common, free_of_sites) // BLOCK_SIZE


def _scores(logits: torch.Tensor, tokens: torch.Tensor, *, normalised: bool) -> torch.Tensor:
    if normalised and logits.is_cuda:
        return log_probs(logits, tokens)
    scores = logits.float().log_softmax(1) if normalised else logits
    return scores.gather(1, tokens[:, None])[:, 0]
