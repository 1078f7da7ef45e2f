"""Generation with no server: token ids and vectors in, completions out."""

import secrets
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from nla_megatron.compat.types import EngineRequest, Model, SamplingParams
from nla_megatron.console import progress
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.generation.contract import NOT_FINITE, match_sites
from nla_megatron.generation.encoder_decoder.batch_generator import (
    EncoderDecoderGenerator,
    check_encoder_decoder,
)
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.generation.engine_tokenizer import EngineTokenizer
from nla_megatron.generation.requests import Completion, Decoding, Progress, Request, seed_of
from nla_megatron.generation.scheduler import Job, Scheduler
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import ModelSource

if TYPE_CHECKING:
    from nla_megatron.generation.engine import Engine

GPU_STEPS_A_TURN = 8
"""Lending a model to its engine walks all its modules, which is slow beside a step on a GPU."""


class Generator:
    """A model in Megatron's engine, which is suspended between calls.

    Nothing that calls compute outlives them, so the weights may change whenever none is open.
    """

    def __init__(
        self, model: Model, tokenizer: EngineTokenizer, options: EngineOptions | None = None
    ) -> None:
        from nla_megatron.generation.engine import Engine

        options = options or EngineOptions()
        # A library leaves the garbage collector alone. Replicas of an MoE model run in lockstep.
        config = {
            "gc_mode": "default",
            "offset_sampling_seed_by_dp_rank": model.config.expert_model_parallel_size == 1,
        }
        self.engine = Engine(model, tokenizer, replace(options, config=config | options.config))
        self._scheduler = Scheduler(self.engine)
        self.engine.step_without_a_loop()
        weakref.finalize(self, self.engine.release_graphs)

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        """Every rank passes the same arguments and gets all results. Replicas share the work."""
        jobs = [(request, self._params(request, decoding, i)) for i, request in enumerate(requests)]
        groups = self.engine.pg_collection
        replicas = groups.dp.size()
        if replicas == 1 or groups.ep.size() > 1:
            return self._run(jobs)
        try:
            mine: list[Completion] | InputError = self._run(jobs[groups.dp.rank() :: replicas])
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

        Between turns the model is free, and other calls share the batch. The weights must not
        change until the stream ends or is closed. Each replica does all of the work.
        """
        if decoding.seed is None and self.engine.pg_collection.dp.size() > 1:
            shared = [secrets.randbits(62)]  # or each replica would give answers of its own
            dist.broadcast_object_list(shared, 0)
            decoding = replace(decoding, seed=shared[0])
        return self._turns([(r, self._params(r, decoding, i)) for i, r in enumerate(requests)])

    def _params(self, request: Request, decoding: Decoding, index: int) -> SamplingParams:
        """Check one request, and return its `SamplingParams`."""
        from megatron.core.inference import sampling_params

        contract, limit = self.engine.contract, request.max_new_tokens or decoding.max_new_tokens
        params = sampling_params.SamplingParams(
            **decoding.filters,
            num_tokens_to_generate=contract.new_tokens(request.ids, limit),
            seed=seed_of(decoding.seed, index) if request.seed is None else request.seed,
            return_log_probs=decoding.log_probs,
            skip_prompt_log_probs=True,
        )
        contract.check(request.ids, params)
        if request.positions is None:
            count = 0 if request.vectors is None else len(request.vectors)
            match_sites(request.ids, contract.sidecar, count)
        return params

    def _run(self, jobs: Sequence[Job]) -> list[Completion]:
        done: dict[int, Completion] = {}
        with (
            self._scheduler.call(jobs, shares=False) as call,
            self.engine.running(),
            progress("Generating", len(jobs), "answers") as bar,
        ):
            while call.has_work:
                self._scheduler.step(call)
                for index, record in call.take_finished().items():
                    done[index] = self._completion(record)
                    bar.update()
        return [done[index] for index in range(len(jobs))]

    def _turns(self, jobs: Sequence[Job]) -> Iterator[dict[int, Progress]]:
        steps = GPU_STEPS_A_TURN if torch.cuda.is_available() else 1
        with self._scheduler.call(jobs, shares=True) as call:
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
            raise InputError(self.engine.contract.not_finite)
        ids, params = request.generated_tokens, request.sampling_params
        ends = self.engine.controller.terminating_token_ids(params.termination_id)
        log_probs = list(request.generated_log_probs or ()) if params.return_log_probs else None
        return Completion(ids, log_probs, "stop" if ids and ids[-1] in ends else "length")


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
