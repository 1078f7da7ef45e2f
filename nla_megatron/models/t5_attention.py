"""Self- and cross-attention with Megatron's parameter names, a position bias and a cache.

Shapes: n new positions, b rows, m sources, s key positions, h this rank's heads, d channels.
A boolean mask is true where attention is forbidden, as in Megatron.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nla_megatron.compat.types import Config

# Not cuDNN's, which compiles for each new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Chunk:
    """What the decoder's layers get as their `inference_context`. Both halves start `[layers]`."""

    positions: Tensor
    """`[n]`: the slots of `past` that this chunk fills."""
    past: Tensor
    """`[layers, 2, b, h, capacity, d]`: self-attention's keys and values."""
    memory: Tensor
    """`[layers, 2, m, h, s, d]`: cross-attention's."""


class _Attention(MegatronModule):
    def __init__(
        self,
        config: Config,
        layer_number: int,
        pg_collection: Any,
        tp_group: dist.ProcessGroup | None = None,
        **unused: Any,
    ) -> None:
        """The heads are split over `tp_group`, by default the layer's."""
        super().__init__(config)
        self.index = layer_number - 1
        self.tp_group = pg_collection.tp if tp_group is None else tp_group
        self.heads, rest = divmod(config.num_attention_heads, self.tp_group.size())
        if rest or config.num_query_groups != config.num_attention_heads:
            raise ValueError(
                f"{config.num_attention_heads} heads with {config.num_query_groups} K/V heads do "
                f"not fit a group of {self.tp_group.size()}: each rank needs as many of both."
            )
        self.linear_proj = RowParallelLinear(
            config.num_attention_heads * config.kv_channels,
            config.hidden_size,
            config=config,
            init_method=config.output_layer_init_method,
            bias=config.add_bias_linear,
            input_is_parallel=True,
            skip_bias_add=True,
            tp_group=self.tp_group,
        )

    def _projection(self, parts: int) -> ColumnParallelLinear:
        config = self.config
        return ColumnParallelLinear(
            config.hidden_size,
            parts * config.num_attention_heads * config.kv_channels,
            config=config,
            init_method=config.init_method,
            bias=config.add_bias_linear,
            tp_group=self.tp_group,
        )

    def _project(self, linear: ColumnParallelLinear, hidden: Tensor) -> Tensor:
        """Map `[n, b, width]` to `[parts, b, h, n, d]`."""
        parts = linear(hidden)[0].unflatten(2, (self.heads, -1, self.config.kv_channels))
        return parts.permute(3, 1, 2, 0, 4)

    def _attend(self, query: Tensor, keys_values: Tensor, bias: Tensor | None) -> Tensor:
        with sdpa_kernel(_BACKENDS):
            return F.scaled_dot_product_attention(
                query, keys_values[0], keys_values[1], bias, scale=self.config.softmax_scale
            )

    def _output(self, attended: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.linear_proj(attended.permute(2, 0, 1, 3).flatten(2))


class SelfAttention(_Attention):
    """Attends wherever its mask allows, so it serves the encoder and the decoder."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.linear_qkv = self._projection(3)

    def forward(
        self,
        hidden: Tensor,
        attention_mask: Tensor | None,
        attention_bias: Tensor | None = None,
        inference_context: Chunk | None = None,
        rotary_pos_emb: Tensor | None = None,
        **unused: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if rotary_pos_emb is not None:
            raise ValueError("position_embedding_type must be relative or learned_absolute")
        parts = self._project(self.linear_qkv, hidden)
        query, keys_values = parts[0], parts[1:]
        if (chunk := inference_context) is not None:
            keys_values = chunk.past[self.index].index_copy_(3, chunk.positions, keys_values)
        bias = additive(attention_mask, attention_bias, hidden.dtype)
        return self._output(self._attend(query, keys_values, bias))


class CrossAttention(_Attention):
    """Attends over the sources. Each may serve several consecutive rows."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.linear_q, self.linear_kv = self._projection(1), self._projection(2)

    def keys_values(self, encoded: Tensor) -> Tensor:
        """Map the encoder's output to `[2, m, h, s, d]`."""
        return self._project(self.linear_kv, encoded)

    def forward(
        self,
        hidden: Tensor,
        attention_mask: Tensor | None,
        key_value_states: Tensor,
        inference_context: Chunk | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        chunk = inference_context
        memory = chunk.memory[self.index] if chunk else self.keys_values(key_value_states)
        # The rows of one source become more queries of it, so its memory is never repeated.
        query = self._project(self.linear_q, hidden)[0]
        query = query.unflatten(0, (memory.shape[1], -1)).transpose(1, 2).flatten(2, 3)
        attended = self._attend(query, memory, additive(attention_mask, None, hidden.dtype))
        return self._output(attended.unflatten(2, (-1, len(hidden))).transpose(1, 2).flatten(0, 1))


def additive(mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return what to add to the scores: `bias`, and -inf under `mask`, unless that is done."""
    if mask is None or mask.is_floating_point():
        return bias if mask is None else mask
    # The fused kernels want the keys' axis last in memory, and Megatron's bias has the heads'.
    allowed = mask.new_zeros((), dtype=dtype) if bias is None else bias.contiguous()
    return torch.where(mask, -torch.inf, allowed)
