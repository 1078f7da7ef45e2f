"""A model on one GPU with a paged K/V cache of its own, whose decoding steps are CUDA graphs.

Shapes: t tokens, r rows, w blocks of the longest row, d the model's width.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from nla_megatron.compat.devices import device, to_device
from nla_megatron.compat.fusion_seams import attending_with, plain_angles
from nla_megatron.compat.layer_seams import configured
from nla_megatron.compat.types import Model
from nla_megatron.compat.version import attention_cap
from nla_megatron.generation.engine_options import BLOCK_SIZE
from nla_megatron.injection.plan import Plan
from nla_megatron.kernels.paged_attention import paged_attention
from nla_megatron.kernels.rope import rotate_into_cache, rotate_into_cache_in_torch
from nla_megatron.models.head import head_at
from nla_megatron.models.injector import injecting
from nla_megatron.models.turns import use_model
from nla_megatron.runtime.graphs import GraphPool
from nla_megatron.runtime.host_threads import one_host_thread
from nla_megatron.runtime.ranks import use_layout

SPARE_BLOCK = 0
"""Nothing is written to it. It fills a row's table past its end, and a graph's unused rows."""


@dataclass(frozen=True)
class _Pass:
    positions: Tensor
    blocks: Tensor
    """`[t]`, as the positions are: where each token's key and value go."""
    bounds: Tensor
    lengths: Tensor
    table: Tensor
    longest: int


class CachedModel:
    @classmethod
    def of(cls, model: Model, rows: int, length: int, *, graphs: bool) -> Self | None:
        """Return None for a model that only Megatron's engine can run."""
        groups = model.pg_collection
        is_whole = groups.tp.size() == groups.pp.size() == 1 and isinstance(model, GPTModel)
        if not is_whole or model.config.num_moe_experts or model.config.transformer_impl != "local":
            return None
        use_layout(model.config)
        angles = plain_angles(model, length)
        return None if angles is None else cls(model, rows, angles, graphs)

    def __init__(self, model: Model, rows: int, angles: Tensor, graphs: bool) -> None:
        self.model, self._angles, self._has_graphs = model, angles, graphs
        width = -(-len(angles) // BLOCK_SIZE)
        # A graph reads its rows from these addresses.
        zeros = functools.partial(torch.zeros, dtype=torch.int32, device=device())
        self.tokens, self.positions = zeros(rows, dtype=torch.long), zeros(rows)
        self._table = zeros(rows, width)
        self._numbers = torch.arange(rows + 1, dtype=torch.int32, device=device())
        self._cache = torch.empty(0, 0, 0)
        self._graphs: dict[int, Callable[[], Tensor]] = {}
        self._addresses: list[int] = []
        self._pass: _Pass

    def reserve(self, blocks: int) -> int:
        """Grow the cache to so many blocks, and return how many it has. What it held is lost."""
        if blocks > self._cache.shape[2]:
            config, self._cache = self.model.config, torch.empty(0, 0, 0)
            self._graphs.clear()
            torch.cuda.empty_cache()
            block = BLOCK_SIZE, config.num_query_groups, config.kv_channels
            self._cache = torch.empty(
                config.num_layers, 2, blocks, *block, dtype=config.params_dtype, device=device()
            )
            self._cache[:, :, SPARE_BLOCK] = 0
        return self._cache.shape[2]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround the other calls. Outside, the model is as if it had never had a cache."""
        use_model(model := self.model)
        # A graph holds the weights' addresses, and an optimizer may give them new ones.
        if (addresses := [weight.data_ptr() for weight in model.parameters()]) != self._addresses:
            self._addresses = addresses
            self._graphs.clear()
        with (
            torch.inference_mode(),
            one_host_thread(),
            configured(model, training=False),
            attending_with(model, self._attend),
        ):
            yield

    def read(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        rows: np.ndarray,
        table: np.ndarray,
        plan: Plan | None,
    ) -> None:
        """Cache `[t]` tokens of prompts. Those of one row of `table` stand together, in order."""
        ends = np.flatnonzero(np.diff(rows, append=-1))
        bounds, blocks = np.append(0, ends + 1), table[rows, positions // BLOCK_SIZE]
        layout = positions, blocks, bounds, positions[ends] + 1, table[rows[ends]]
        here, there, bounded, lengths, own = (_sent(part, np.int32) for part in layout)
        with injecting(self.model, plan):
            self._run(_sent(tokens, np.int64), _Pass(here, there, bounded, lengths, own, len(rows)))

    def copy_blocks(self, sources: np.ndarray, targets: np.ndarray) -> None:
        here, there = _sent(sources, np.int64), _sent(targets, np.int64)
        for layer in self._cache:
            layer.index_copy_(1, there, layer.index_select(1, here))

    def set_rows(self, tokens: np.ndarray, positions: np.ndarray, table: np.ndarray) -> None:
        """Give each row its latest token, which is not cached yet."""
        rows, width = table.shape
        self.positions.zero_()
        self._table.fill_(SPARE_BLOCK)
        self.tokens[:rows], self.positions[:rows] = _sent(tokens), _sent(positions)
        self._table[:rows, :width] = _sent(table)

    def next_logits(self, rows: int) -> Tensor:
        """Cache the first rows' `tokens`, and return `[r, V]`. The caller then moves those on."""
        if not self._has_graphs:
            hidden = self._step(rows)
        else:
            if (size := min(_graph_size(rows), len(self.tokens))) not in self._graphs:
                if not self._graphs:
                    self._pool = GraphPool()
                self._graphs[size] = self._pool.capture(functools.partial(self._step, size))
            hidden = self._graphs[size]()
        return head_at(self.model, hidden, self._numbers[:rows], gather=False)[:, 0]

    def _step(self, rows: int) -> Tensor:
        positions, table = self.positions[:rows], self._table[:rows]
        blocks = table.gather(1, positions[:, None].long() // BLOCK_SIZE)[:, 0]
        bounds = self._numbers[: rows + 1]
        return self._run(
            self.tokens[:rows], _Pass(positions, blocks, bounds, positions + 1, table, 1)
        )

    def _run(self, tokens: Tensor, this: _Pass) -> Tensor:
        self._pass = this
        embeddings = self.model.embedding(tokens[None], this.positions[None])
        return self.model.decoder(embeddings, None, rotary_pos_emb=self._angles)

    def _attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, angles: Any) -> Tensor:
        this, config, number = self._pass, layer.config, layer.layer_number
        keys, values = self._cache[number - 1]
        query = (rotate_into_cache if query.is_cuda else rotate_into_cache_in_torch)(
            *(query, key, value, keys, values),
            angles=angles,
            positions=this.positions,
            blocks=this.blocks,
            spare_block=SPARE_BLOCK,
        )
        window = config.window_size
        is_windowed = is_layer_window_attention(window, config.window_attn_skip_freq, number)
        return paged_attention(
            *(query, keys, values, this.bounds, this.lengths, this.table),
            longest_query=this.longest,
            scale=layer.get_softmax_scale(query),
            look_back=window[0] if is_windowed else -1,
            cap=attention_cap(config),
        )


def _graph_size(rows: int) -> int:
    """Up to 64 rows a step only reads the weights. Past that, products work in tiles of rows."""
    step = 128 if rows > 256 else 64
    return next((size for size in (1, 8, 32) if rows <= size), rows + -rows % step)


def _sent(values: np.ndarray, kind: Any = None) -> Tensor:
    return to_device(torch.from_numpy(np.ascontiguousarray(values, kind)))
