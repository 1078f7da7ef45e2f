"""Gemma 4's attention. Megatron's has one shape for all blocks, and each its own keys and values.

Shapes: s positions, b sequences, t packed tokens, h heads of this rank, d their width.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from nla_megatron.compat.devices import device
from nla_megatron.compat.types import Config, Context
from nla_megatron.errors import InputError
from nla_megatron.kernels.paged_attention import paged_attention
from nla_megatron.models.causal_attention import CausalAttention, SharedPacking
from nla_megatron.models.gemma4_shape import BlockShape
from nla_megatron.models.norm import StandaloneNorm


class Gemma4Attention(MegatronModule):
    def __init__(
        self, config: Config, layer_number: int, pg_collection: Any, shape: BlockShape, **_: Any
    ) -> None:
        super().__init__(config)
        self.tp_group, self._width = pg_collection.tp, shape.head_width
        if shape.kv_heads % (ranks := self.tp_group.size()):
            raise InputError(
                f"--tensor-model-parallel-size {ranks} does not divide the {shape.kv_heads} K/V "
                f"heads of block {layer_number - 1}."
            )
        self._kv_heads = shape.kv_heads // ranks
        owner = layer_number - 1 if shape.keys_from is None else shape.keys_from
        self._cache_number = owner + 1 - get_transformer_layer_offset(config)
        self._frequencies = shape.frequencies().to(device())  # not a buffer, which bf16 would round
        self.core_attention = CausalAttention(config, layer_number, 1.0, pg_collection)
        self._earlier: Callable[[], Any] | None = None
        self._lends, self._latest = False, tuple[Tensor, ...]()

        common = {"config": config, "bias": False, "tp_group": self.tp_group}

        def projection(heads: int) -> Any:
            return tensor_parallel.ColumnParallelLinear(
                config.hidden_size, heads * self._width, init_method=config.init_method, **common
            )

        def norm() -> StandaloneNorm:
            return StandaloneNorm(config, self._width, config.layernorm_epsilon)

        self.linear_q, self.q_layernorm = projection(config.num_attention_heads), norm()
        if shape.keys_from is None:
            self.linear_k, self.k_layernorm = projection(shape.kv_heads), norm()
            self.linear_v = None if shape.keys_are_values else projection(shape.kv_heads)
        self.linear_proj = tensor_parallel.RowParallelLinear(
            config.num_attention_heads * self._width,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            **common,
        )

    def borrow_from(self, earlier: "Gemma4Attention") -> None:
        """Attend to the keys and values of a block that runs before this one."""
        self._earlier = earlier.lend()

    def lend(self) -> Callable[[], tuple[Tensor, ...]]:
        self._lends = True
        return lambda: self._latest

    def forget(self) -> None:
        """Let go of what was lent, once the pass is over."""
        self._latest = ()

    def forward(
        self,
        hidden: Tensor,
        inference_context: Context | None = None,
        packed_seq_params: Any = None,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        """Map `[s, b, ...]` to the same, as Megatron's attention does."""
        query = self.q_layernorm(self._heads(self.linear_q, hidden))
        positions = _positions(len(query), inference_context, packed_seq_params)
        angles = (positions[:, None] * self._frequencies)[:, None, None]
        query = _rotated(query, angles)
        key, value = self._earlier() if self._earlier else self._keys_and_values(hidden, angles)
        if self._lends:
            self._latest = key, value
        if inference_context is not None:
            mixed = self._through_cache(query[:, 0], key[:, 0], value[:, 0], inference_context)
        elif packed_seq_params is not None:
            rows = (tokens[:, 0] for tokens in (query, key, value))
            mixed = self.core_attention(*rows, None, packed_seq_params=packed_seq_params)
        else:
            mixed = self.core_attention(query, key, value, None)
        return self.linear_proj(mixed.reshape(*query.shape[:2], -1))

    def _heads(self, projection: Any, hidden: Tensor) -> Tensor:
        return projection(hidden)[0].unflatten(-1, (-1, self._width))

    def _keys_and_values(self, hidden: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        key = self._heads(self.linear_k, hidden)
        value = self._heads(self.linear_v, hidden) if self.linear_v else key
        value = F.rms_norm(value, [self._width], eps=self.config.layernorm_epsilon)
        return _rotated(self.k_layernorm(key), angles), value

    def _through_cache(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """The engine's pages suit the widest block. A narrower one uses the start of each page."""
        *pages, table = context.key_value_cache(self._cache_number)
        keys, values = (x.view(-1, x.shape[1], self._kv_heads, self._width) for x in pages)
        stride, step = len(keys) // len(pages[0]), context.gpu_view
        if not self._earlier:
            page = step.token_to_block_idx[: len(key)] * stride
            place = step.token_to_local_position_within_kv_block[: len(key)]
            keys[page, place], values[page, place] = key, value
        (bounds, longest), (_, lengths, _) = context.cu_query_lengths(), context.cu_kv_lengths()
        return paged_attention(
            *(query, keys, values, bounds, lengths, table * stride),
            longest_query=longest,
            scale=1.0,
            look_back=self.core_attention.look_back,
        )


def _positions(count: int, context: Context | None, rows: Any) -> Tensor:
    """Return `[s]`: where each token stands in its own sequence."""
    if context is not None:
        return context.gpu_view.token_to_position_in_request[:count]
    places = torch.arange(count, device=device())
    if rows is None:
        return places
    shares = isinstance(rows, SharedPacking)
    own, whole = (rows.query_bounds, rows.key_bounds) if shares else [rows.cu_seqlens_q] * 2
    return places + (whole.diff() - own[1:]).repeat_interleave(own.diff(), output_size=count)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    first, second, cos, sin = *heads.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
