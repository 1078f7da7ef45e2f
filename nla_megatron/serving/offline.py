"""Generation with no server: token ids and vectors in, token ids out."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from nla_megatron.compat.cuda_graphs import forget_cuda_graphs
from nla_megatron.errors import InputError
from nla_megatron.formats.sidecar import Sidecar
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.source import ModelSource
from nla_megatron.serving.contract import check_sampling, match_sites
from nla_megatron.serving.engine import EngineOptions, load_engine
from nla_megatron.serving.vectors import as_offload_params, seed_of


def load_generator(
    source: ModelSource, layout: Layout, sidecar: Sidecar | None, options: EngineOptions
) -> Any:
    """Return a `Generator`, or its like for an encoder-decoder model."""
    if source.architecture.is_encoder_decoder:
        from nla_megatron.serving.encoder_decoder import EncoderDecoderGenerator

        return EncoderDecoderGenerator(source, layout, sidecar)
    # A library leaves the garbage collector alone. Replicas of an MoE model run in lockstep.
    config = {
        "gc_mode": "default",
        "offset_sampling_seed_by_dp_rank": layout.expert_model_parallel_size == 1,
    }
    options = replace(options, config=config | options.config)
    return Generator(load_engine(source, layout, sidecar, options))


class Generator:
    """Runs an engine until a list of prompts is done."""

    def __init__(self, engine: Any) -> None:
        from megatron.core.inference.utils import InferenceMode

        self.engine = engine
        # The engine leaves this on, which changes how every other model in the process runs.
        InferenceMode.unset_active()
        model = engine.controller.inference_wrapped_model.model
        weakref.finalize(self, forget_cuda_graphs, model)

    def generate(
        self,
        prompts: list[list[int]],
        vectors: Sequence[Tensor] | None,
        *,
        temperature: float,
        top_k: int,
        top_p: float,
        max_new_tokens: int,
        seed: int | None,
    ) -> list[list[int]]:
        """Return each prompt's new tokens, without the EOS. `vectors[i]` is raw, `[k, d]`.

        Every rank passes the same arguments and gets the whole result. Data-parallel replicas
        share out the work.
        """
        from megatron.core.inference.sampling_params import SamplingParams

        check_sampling(temperature, top_k, top_p, max_new_tokens)
        contract, requests = self.engine.nla_contract, []
        for index, ids in enumerate(prompts):
            params = SamplingParams(
                temperature=float(temperature),
                top_k=top_k,
                top_p=float(top_p),
                num_tokens_to_generate=contract.new_tokens(ids, max_new_tokens),
                seed=seed_of(seed, index),
            )
            rows = None if vectors is None else vectors[index].float().numpy(force=True)
            contract.check(ids, params)
            match_sites(ids, contract.sidecar, 0 if rows is None else len(rows))
            requests.append((ids, params, rows))

        groups = self.engine.pg_collection
        replicas = groups.dp.size()
        if replicas == 1 or groups.ep.size() > 1:
            return self._run(requests)
        shares: list[Any] = [None] * replicas
        dist.all_gather_object(shares, self._run(requests[groups.dp.rank() :: replicas]), groups.dp)
        return [shares[index % replicas][index // replicas] for index in range(len(requests))]

    def _run(self, requests: list[tuple[list[int], Any, Any]]) -> list[list[int]]:
        from megatron.core.inference.utils import InferenceMode

        engine = self.engine
        answers: list[list[int]] = [[] for _ in requests]
        running: dict[int, int] = {}

        def step() -> None:
            for request in engine.step_modern()["finished_requests"]:
                if request.request_id in running:  # others are left from an interrupted call
                    answers[running.pop(request.request_id)] = self._new_tokens(request)

        with InferenceMode.active():
            for index, (ids, params, rows) in enumerate(requests):
                # A short queue keeps the batch full without holding a whole data set on the GPU.
                while len(running) >= 2 * engine.context.max_requests:
                    step()
                running[request_id := next(engine.request_counter)] = index
                carried = None if rows is None else as_offload_params(rows)
                engine.add_request(request_id, ids, params, offload_params=carried)
            while running:
                step()
        return answers

    def _new_tokens(self, request: Any) -> list[int]:
        if request.failed():
            causes = "; ".join(repr(event.payload) for event in request.events if event.payload)
            raise InputError(f"the engine refused a prompt: {causes}")
        tokens = request.generated_tokens
        ends = self.engine.controller.terminating_token_ids(request.sampling_params.termination_id)
        return tokens[:-1] if tokens and tokens[-1] in ends else tokens
