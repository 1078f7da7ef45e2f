"""Generation with no server: token ids and vectors in, completions out."""

import functools
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from nla_megatron.compat.types import EngineRequest, Model
from nla_megatron.console import progress
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.generation.contract import NOT_FINITE, Contract, match_sites
from nla_megatron.generation.encoder_decoder.batch_generator import (
    EncoderDecoderGenerator,
    check_encoder_decoder,
)
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.generation.engine_tokenizer import EngineTokenizer
from nla_megatron.generation.requests import Completion, Decoding, Job, Progress, Request, seed_of
from nla_megatron.generation.scheduler import Scheduler
from nla_megatron.models.injector import sidecar_of
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import ModelSource

if TYPE_CHECKING:
    from nla_megatron.generation.engine import Engine

GPU_STEPS_A_TURN = 8
"""Lending a model to its engine walks all its modules, which is slow beside a step on a GPU."""


class Generator:
    """A model that answers requests, in a `BatchDecoder` where it can, and else in the `Engine`.

    Nothing that calls compute outlives them, so the weights may change whenever none is open.
    """

    def __init__(
        self, model: Model, tokenizer: EngineTokenizer, options: EngineOptions | None = None
    ) -> None:
        from nla_megatron.generation.batch_decoder import BatchDecoder

        self.model, self.tokenizer = model, tokenizer
        self._options = options = options or EngineOptions()
        self.contract = Contract(
            sidecar=sidecar_of(model),
            vocab_size=min(tokenizer.vocab_size, model.vocab_size),
            max_length=options.length_for(model),
            dtype=str(model.config.params_dtype),
        )
        self._decoder = BatchDecoder.of(model, self.contract, tokenizer.ends, options)
        if not self._decoder:
            self.engine  # noqa: B018  (it sizes its cache now, by the memory that is free)

    @property
    def engine(self) -> "Engine":
        return self._scheduler.engine

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        """Every rank passes the same arguments and gets all results. Replicas share the work."""
        jobs, groups = self._checked(requests, decoding), self.model.pg_collection
        decoder = self._decoder
        run = decoder.run if decoder and all(map(decoder.takes, jobs)) else self._run_in_engine

        def answer(share: Sequence[Job]) -> list[Completion]:
            with progress("Generating", len(share), "answers") as bar:
                return run(share, decoding, bar.update)

        if (replicas := groups.dp.size()) == 1 or groups.ep.size() > 1:
            return answer(jobs)
        try:
            mine: list[Completion] | InputError = answer(jobs[groups.dp.rank() :: replicas])
        except InputError as error:  # the other replicas must raise too, or they would wait
            mine = error
        shares: list[Any] = [None] * replicas
        dist.all_gather_object(shares, mine, groups.dp)
        for share in shares:
            if isinstance(share, InputError):
                raise share
        return [shares[index % replicas][index // replicas] for index in range(len(jobs))]

    def stream(
        self, requests: Sequence[Request], decoding: Decoding
    ) -> Iterator[dict[int, Progress]]:
        """Yield, every few steps, the answers that are under way or have just ended, by index.

        Between turns the model is free, and other streams share the batch. The weights must not
        change until the stream ends or is closed. Each replica does all of the work.
        """
        if decoding.seed is None and self.model.pg_collection.dp.size() > 1:
            shared = [secrets.randbits(62)]  # or each replica would give answers of its own
            dist.broadcast_object_list(shared, 0)
            decoding = replace(decoding, seed=shared[0])
        return self._turns(self._checked(requests, decoding), decoding)

    @functools.cached_property
    def _scheduler(self) -> Scheduler:
        from nla_megatron.generation.engine import Engine

        # A library leaves the garbage collector alone. Replicas of an MoE model run in lockstep.
        config = {
            "gc_mode": "default",
            "offset_sampling_seed_by_dp_rank": self.model.config.expert_model_parallel_size == 1,
        }
        options = replace(self._options, config=config | self._options.config)
        engine = Engine(self.model, self.tokenizer, options)
        engine.step_without_a_loop()
        weakref.finalize(self, engine.release_graphs)
        return Scheduler(engine)

    def _checked(self, requests: Sequence[Request], decoding: Decoding) -> list[Job]:
        contract, jobs = self.contract, list[Job]()
        for index, request in enumerate(requests):
            ids, vectors, sites = request.ids, request.vectors, request.positions
            if not (jobs and ids is jobs[-1].ids):  # most calls give all requests one list
                contract.check_length(ids)
                contract.check_ids(ids)
            if sites is None:
                sites = match_sites(ids, contract.sidecar, 0 if vectors is None else len(vectors))
            limit = contract.new_tokens(ids, request.max_new_tokens or decoding.max_new_tokens)
            seed = seed_of(decoding.seed, index) if request.seed is None else request.seed
            jobs.append(Job(ids, sites, vectors, limit, seed))
        return jobs

    def _run_in_engine(
        self, jobs: Sequence[Job], decoding: Decoding, count: Callable[[], object]
    ) -> list[Completion]:
        done: dict[int, Completion] = {}
        with self._scheduler.call(jobs, decoding, shares=False) as call, self.engine.running():
            while call.has_work:
                self._scheduler.step(call)
                for index, record in call.take_finished().items():
                    done[index] = self._completion(record)
                    count()
        return [done[index] for index in range(len(jobs))]

    def _turns(self, jobs: Sequence[Job], decoding: Decoding) -> Iterator[dict[int, Progress]]:
        steps = GPU_STEPS_A_TURN if torch.cuda.is_available() else 1
        with self._scheduler.call(jobs, decoding, shares=True) as call:
            while call.has_work or call.finished:
                with self.engine.running():
                    for _ in range(steps):
                        if call.has_work:
                            self._scheduler.step(call)
                ended = {i: self._completion(record) for i, record in call.take_finished().items()}
                yield {**ended, **self._scheduler.tokens_so_far(call)}

    def _completion(self, request: EngineRequest) -> Completion:
        if request.failed():
            causes = "; ".join(repr(event.payload) for event in request.events if event.payload)
            raise InputError(f"the engine refused a prompt: {causes}")
        if request.finish_reason == NOT_FINITE:
            raise InputError(self.contract.not_finite)
        ids, params = request.generated_tokens, request.sampling_params
        log_probs = list(request.generated_log_probs or ()) if params.return_log_probs else None
        has_stopped = ids and ids[-1] in self.tokenizer.ends
        return Completion(ids, log_probs, "stop" if has_stopped else "length")


def load_generator(
    source: ModelSource,
    layout: Layout,
    injection: Sidecar | None,
    options: EngineOptions | None = None,
) -> Generator | EncoderDecoderGenerator:
    """Load a model into the generator of its kind. With no `injection`, it reads plain text."""
    check_generates(source)
    if source.architecture.is_encoder_decoder:
        check_encoder_decoder(source, layout)
        return EncoderDecoderGenerator(load_model(source, layout, injection), source.architecture)
    tokenizer = EngineTokenizer(source)
    return Generator(load_model(source, layout, injection), tokenizer, options)


def load_engine(
    source: ModelSource, layout: Layout, injection: Sidecar | None, options: EngineOptions
) -> "Engine":
    """Load a decoder-only model into an `Engine`, for a caller that steps it itself."""
    tokenizer, model = EngineTokenizer(source), load_model(source, layout, injection)
    from nla_megatron.generation.engine import Engine

    return Engine(model, tokenizer, options)


def check_generates(source: ModelSource) -> None:
    if source.architecture.has_value_head:
        raise InputError(f"{source.name} is a reconstructor: it gives vectors, not text.")
