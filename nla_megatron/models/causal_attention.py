"""Causal attention on torch's fused kernels, with packed sequences and context parallelism.

Shapes: s positions, b sequences, t packed tokens, h heads, d channels of a head.
"""

import contextlib
import inspect
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from nla_megatron.compat.devices import is_before_ampere
from nla_megatron.compat.layer_seams import divert
from nla_megatron.compat.types import Config, Model
from nla_megatron.compat.version import attention_cap
from nla_megatron.kernels.dense_attention import attend
from nla_megatron.models.zigzag import chunk_positions, rank_chunks, rank_positions

# The kernel always took fewer K/V heads than query heads. After torch 2.11 it must be told.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
_WIDEST_FLASH_HEAD = 256


@dataclass
class SharedPacking(PackedSeqParams):
    """Rows that attend to one another's first tokens. To Megatron, they are one long sequence."""

    _: KW_ONLY
    query_bounds: Tensor
    keys: Tensor
    """Each row's positions in turn, shared or its own, as places among the packed tokens."""
    key_bounds: Tensor


class CausalAttention(nn.Module):
    """The core attention of a layer spec that has no Transformer Engine, or that caps scores."""

    def __init__(
        self,
        config: Config,
        layer_number: int,
        softmax_scale: float | None,
        pg_collection: Any,
        **unused: Any,
    ) -> None:
        super().__init__()
        self.config = config
        self.softmax_scale = softmax_scale or config.kv_channels**-0.5
        self.cap: float | None = attention_cap(config)
        self._has_flash = not is_before_ampere()
        self.cp_group = pg_collection.cp
        windowed = is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, layer_number
        )
        self.look_back: int = config.window_size[0] if windowed else -1

    @staticmethod
    def supports(config: Config) -> bool:
        return config.softmax_type == "vanilla"

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        packed_seq_params: Any = None,
        **unused: Any,
    ) -> Tensor:
        """Map `[s, b, h, d]` to `[s, b, h * d]`, or packed `[t, h, d]` to `[t, h * d]`."""
        if isinstance(rows := packed_seq_params, SharedPacking):
            bounds = (rows.query_bounds, rows.key_bounds, rows.max_seqlen_q)
            # An index would sum the gradients of a shared token one by one, rounding each sum.
            pairs = F.embedding(rows.keys, torch.cat([key, value], 1).flatten(1))
            key, value = pairs.unflatten(1, (2, *key.shape[1:])).unbind(1)
            return self._packed(query, key, value, *bounds).flatten(1)
        if packed_seq_params is not None:
            bounds, longest = packed_seq_params.cu_seqlens_q, packed_seq_params.max_seqlen_q
            return self._sharded(query, key, value, bounds, longest).flatten(1)

        length, batch = query.shape[:2]
        by_row = [tensor.transpose(0, 1) for tensor in (query, key, value)]
        if self.cp_group.size() == 1:
            out = self._dense(*by_row)
        else:
            longest = length * self.cp_group.size()
            bounds = torch.arange(batch + 1, dtype=torch.int32, device=query.device) * longest
            query, key, value = (tensor.flatten(0, 1) for tensor in by_row)
            out = self._sharded(query, key, value, bounds, longest).unflatten(0, (batch, length))
        return out.transpose(0, 1).flatten(2).contiguous()

    def _sharded(
        self, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int
    ) -> Tensor:
        """Gather all keys and values, then let each of this rank's two chunks see its past."""
        size = self.cp_group.size()
        if size == 1:
            return self._packed(query, key, value, bounds, bounds, longest)

        total, chunks = len(query) * size, 2 * size
        dealt = torch.cat([rank_positions(bounds, total, rank, size) for rank in range(size)])
        gathered = tensor_parallel.gather_from_sequence_parallel_region(
            torch.stack([key, value], dim=1), group=self.cp_group
        )[dealt.argsort()]

        out = torch.empty_like(query)
        for half, chunk in enumerate(rank_chunks(self.cp_group.rank(), size)):
            own = chunk_positions(bounds // size, len(query), range(half, half + 1), of=2)
            past = chunk_positions(bounds, total, range(chunk + 1), of=chunks)
            key, value = gathered[past].unbind(1)
            own_bounds = bounds // chunks
            past_bounds = own_bounds * (chunk + 1)
            out[own] = self._packed(query[own], key, value, own_bounds, past_bounds, longest)
        return out

    def _packed(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_bounds: Tensor,
        key_bounds: Tensor,
        longest: int,
    ) -> Tensor:
        """Attend within each sequence of `[t, h, d]`, whose queries are its last positions."""
        is_half = query.is_cuda and query.dtype != torch.float32
        fits = self._has_flash and query.shape[-1] <= _WIDEST_FLASH_HEAD
        if is_half and fits and not (self._dropout or self.cap):
            out = varlen_attn(
                *(query, key, value, query_bounds, key_bounds, longest, longest),
                scale=self.softmax_scale,
                window_size=(self.look_back, 0),
                **_GROUPED,
            )
            assert isinstance(out, Tensor)
            return out

        queries = query[None].split(query_bounds.diff().tolist(), dim=1)
        keys, values = (x[None].split(key_bounds.diff().tolist(), dim=1) for x in (key, value))
        return torch.cat(list(map(self._dense, queries, keys, values)), dim=1)[0]

    def _dense(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend over `[b, s, h, d]`, whose queries are its last positions."""
        queries, keys = query.shape[1], key.shape[1]
        mask = None
        if self.cap or queries != keys or 0 <= self.look_back < keys - 1:
            position = torch.arange(keys, device=query.device)
            distance = position[keys - queries :, None] - position
            mask = (distance >= 0) & (distance <= (keys if self.look_back < 0 else self.look_back))

        # Each tensor-parallel rank has other heads, and so needs other dropout.
        tracker = tensor_parallel.get_cuda_rng_tracker()
        with tracker.fork() if self._dropout else contextlib.nullcontext():
            out = attend(
                *(tensor.transpose(1, 2) for tensor in (query, key, value)),
                seen=mask,
                scale=self.softmax_scale,
                cap=self.cap,
                dropout=self._dropout,
            )
        return out.transpose(1, 2)

    @property
    def _dropout(self) -> float:
        return self.config.attention_dropout if self.training else 0.0


def accept_shared_rows(model: Model) -> None:
    """Give Transformer Engine's attention one of ours, for the batches that it cannot take."""
    for layer in model.modules():
        core: Any = getattr(layer, "core_attention", None)
        if takes_shared_rows(core) and not isinstance(core, CausalAttention):
            config = layer.config
            ours = CausalAttention(
                config, layer.layer_number, config.softmax_scale, layer.pg_collection
            )
            divert(core, ours.eval(), when=_is_shared)


def takes_shared_rows(core: Any) -> bool:
    if type(core) is not TEDotProductAttention:
        return isinstance(core, CausalAttention)
    config = core.config
    own_features = config.fp8_dot_product_attention, config.qk_clip, config.log_max_attention_logit
    return CausalAttention.supports(config) and not any(own_features)


def _is_shared(packed_seq_params: Any = None, **unused: Any) -> bool:
    return isinstance(packed_seq_params, SharedPacking)
