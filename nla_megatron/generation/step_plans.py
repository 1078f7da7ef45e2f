"""Injection inside Megatron's dynamic engine: from a request's vectors to each step's plan.

Vectors ride in a request's `offload_params`, which reach every rank, outlive eviction and are left
out of replies. The leading underscore of their keys keeps HTTP clients from setting them.
"""

import contextlib
import hashlib
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from nla_megatron.compat.devices import device
from nla_megatron.compat.engine import HookedEngine
from nla_megatron.compat.types import Context, EngineRequest
from nla_megatron.errors import InjectionError
from nla_megatron.generation.contract import match_sites
from nla_megatron.generation.requests import POSITIONS_KEY, VECTORS_KEY
from nla_megatron.injection.plan import NO_SITE, Plan, rescale
from nla_megatron.models.injector import Injector

_SITES_KEY = "_nla_sites"


@dataclass(frozen=True)
class Sites:
    """One request's plan: the positions in its prompt, and their raw vectors."""

    positions: list[int]
    vectors: np.ndarray = field(repr=False)


def sites_of(request: EngineRequest) -> Sites | None:
    params = request.offload_params
    return params.get(_SITES_KEY) if isinstance(params, dict) else None


class StepPlanner:
    def __init__(self, engine: HookedEngine, context: Context, injector: Injector) -> None:
        assert injector.sidecar.d_model is not None
        self._engine, self._context, self._injector = engine, context, injector
        self._sidecar, self._width = injector.sidecar, injector.sidecar.d_model

        self._has_late_sites = False
        """Whether any request has had a site among the tokens that it writes."""

        # A graph reads its plan from these addresses. A step has no more sites than tokens.
        graphs = self._context.cuda_graph_batch_dimensions_list
        tokens = max((graph.token_count for graph in graphs if graph.prefill_req_count), default=0)
        self._slots = torch.full((1, tokens), NO_SITE, device=device())
        self._vectors = torch.zeros(tokens, self._width, device=device())

    def admit(self, request: EngineRequest) -> dict[str, Any] | None:
        params = dict(request.offload_params or {})
        vectors = np.frombuffer(params.pop(VECTORS_KEY, b""), np.float32).reshape(-1, self._width)
        if (positions := params.pop(POSITIONS_KEY, None)) is None:
            positions = match_sites(request.prompt_tokens.tolist(), self._sidecar, len(vectors))
        if positions and positions[-1] >= len(request.prompt_tokens):
            assert not self._context.cuda_graph_batch_dimensions_list
            self._has_late_sites = True
        return params | {_SITES_KEY: Sites(positions, vectors)} if positions else None

    @staticmethod
    def block_hashes(request: EngineRequest) -> list[int]:
        """Make each block's hash depend on the vectors up to its end, and on no later one.

        The text ahead of the first site thus keeps its hashes, and all requests share its blocks.
        """
        if (sites := sites_of(request)) is None:
            return request.precomputed_block_hashes
        hashes, seen, digest = list(request.precomputed_block_hashes), 0, hashlib.sha256()
        for block in range(sites.positions[0] // request.block_size_tokens, len(hashes)):
            reached = bisect_left(sites.positions, (block + 1) * request.block_size_tokens)
            digest.update(hashes[block].to_bytes(8) + sites.vectors[seen:reached].tobytes())
            # Megatron keeps hashes as int64, and reserves 0 and below.
            hashes[block], seen = int.from_bytes(digest.digest()[:8]) % (2**63 - 1) + 1, reached
        return hashes

    def forward_pass(self) -> contextlib.AbstractContextManager[None]:
        # As a rule sites are in prompts, so decoding never meets one. Its graphs could not.
        is_free = self._context.is_decode_only() and not self._has_late_sites
        if is_free or not self._injector.holds_site:
            return contextlib.nullcontext()
        plan = None if self._context.is_creating_cuda_graphs else self._plan_of_step()
        if self._context.using_cuda_graph_this_step():
            return self._feeding_graph(plan)
        return contextlib.nullcontext() if plan is None else self._injector.applying(plan)

    def _plan_of_step(self) -> Plan | None:
        """A step holds a slice of each prompt: less what is cached, and what later chunks hold."""
        context = self._context
        active = slice(context.paused_request_count, context.total_request_count)
        lengths = context.request_query_lengths[active].tolist()
        rows, vectors = [], []
        for request_id, offset, length, first_row in zip(
            context.request_ids[active].tolist(),
            context.request_kv_length_offsets[active].tolist(),
            lengths,
            accumulate([0, *lengths[:-1]]),
            strict=True,
        ):
            if sites := sites_of(self._engine.get_request(request_id)):
                low, high = (bisect_left(sites.positions, at) for at in (offset, offset + length))
                rows += [first_row + position - offset for position in sites.positions[low:high]]
                vectors.append(sites.vectors[low:high])
        if not rows:
            return None
        slots = torch.full((1, context.padded_active_token_count), NO_SITE)
        slots[0, rows] = torch.arange(len(rows))
        raw = torch.from_numpy(np.concatenate(vectors)).to(device())
        return Plan(slots.to(device()), rescale(raw, self._sidecar.injection_scale))

    @contextlib.contextmanager
    def _feeding_graph(self, plan: Plan | None) -> Iterator[None]:
        tokens = self._context.padded_active_token_count
        fixed = Plan(self._slots[:, :tokens], self._vectors[:tokens])
        if plan is None:
            fixed.slots.fill_(NO_SITE)
        else:
            fixed.slots.copy_(plan.slots)
            fixed.vectors[: len(plan.vectors)] = plan.vectors
        # The hook runs several times in a capture, and never in a replay.
        with self._injector.offering(fixed):
            yield
        if self._context.is_creating_cuda_graphs and not self._injector.writes:
            raise InjectionError(
                "this model's CUDA graphs were captured before injection was attached, so they "
                "would skip it. Call Megatron's delete_cuda_graphs() before building the engine."
            )
