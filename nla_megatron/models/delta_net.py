"""Gated DeltaNet, which takes attention's place in a block.

Megatron's own does not build without a GPU library, and takes neither shared prompts nor a prefix
cache. Shapes: t tokens of all rows, h value heads of this rank, v their width.
"""

import functools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.core.transformer.utils import (
    make_sharded_tensors_for_checkpoint,
    sharded_state_dict_default,
)
from torch import Tensor, nn

from nla_megatron.compat.devices import to_device
from nla_megatron.compat.types import Config, Context
from nla_megatron.console import remark
from nla_megatron.errors import InputError
from nla_megatron.kernels import delta_chunks
from nla_megatron.kernels.delta_rule import Projected, State, Weights, mix_in_torch
from nla_megatron.kernels.delta_steps import Rows, advance
from nla_megatron.kernels.gated_norm import gated_norm
from nla_megatron.models.causal_attention import SharedPacking


def state_shapes(config: Config) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shapes of one row's `State`, on one rank."""
    ranks, keys = config.tensor_model_parallel_size, config.linear_key_head_dim
    heads, values = config.linear_num_value_heads // ranks, config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads // ranks * keys + heads * values
    return (config.linear_conv_kernel_dim - 1, channels), (heads, keys, values)


class GatedDeltaNet(MegatronModule):
    def __init__(self, config: Config, layer_number: int, pg_collection: Any, **unused: Any):
        super().__init__(config)
        self.layer_number, self.tp_group = layer_number, pg_collection.tp
        groups, heads = config.linear_num_key_heads, config.linear_num_value_heads
        if groups % (ranks := self.tp_group.size()):
            raise InputError(
                f"--tensor-model-parallel-size {ranks} does not divide the {groups} key heads of "
                "this model's linear attention."
            )
        self._groups, self._heads_of_group = groups // ranks, heads // groups
        self._key_width, self._value_width = (
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        )
        values = self._heads_of_group * self._value_width
        # Of one key head: query, key and values; the output's gates; strengths; decays.
        self._widths = [2 * self._key_width + values, values, *[self._heads_of_group] * 2]

        common = {"config": config, "bias": False, "tp_group": self.tp_group}
        self.in_proj = tensor_parallel.ColumnParallelLinear(
            config.hidden_size, groups * sum(self._widths), init_method=config.init_method, **common
        )
        self.out_proj = tensor_parallel.RowParallelLinear(
            groups * values,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            **common,
        )
        channels = self._groups * self._widths[0]
        self.conv1d = nn.Parameter(torch.zeros(channels, 1, config.linear_conv_kernel_dim))
        self.A_log, self.dt_bias = (nn.Parameter(torch.zeros(heads // ranks)) for _ in range(2))
        for parameter in (self.conv1d, self.A_log, self.dt_bias):
            tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        self.out_norm = nn.Parameter(torch.ones(self._value_width))

    def forward(
        self,
        hidden: Tensor,
        inference_context: Context | None = None,
        packed_seq_params: Any = None,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        """Map `[s, b, d]` to the same, as Megatron's attention does."""
        projected, _ = self.in_proj(hidden)
        length, batch = projected.shape[:2]
        by_group = _swapped(projected).reshape(batch * length, self._groups, -1)
        inputs, gate, strength, decay = by_group.split(self._widths, -1)
        tokens = Projected(inputs, strength, decay)
        if inference_context is not None:
            heads = self._continue(tokens, inference_context)
        elif isinstance(rows := packed_seq_params, SharedPacking):
            # The projections are most of the work, and only the recurrence is repeated.
            heads = self._mix(tokens.at(rows.keys), rows.key_bounds)
            left_out = (rows.key_bounds - rows.query_bounds)[1:]
            own = torch.repeat_interleave(left_out, rows.query_bounds.diff(), output_size=length)
            heads = heads.index_select(0, own + torch.arange(length, device=own.device))
        elif rows is not None:
            heads = self._mix(tokens, rows.cu_seqlens_q)
        else:
            heads = self._mix(tokens, to_device(torch.arange(batch + 1).int() * length))
        # Each rank has other heads, so the gradients of the one gain are summed over the ranks.
        gain = tensor_parallel.copy_to_tensor_model_parallel_region(self.out_norm, self.tp_group)
        mixed = gated_norm(heads, gate, gain, self.config.layernorm_epsilon)
        return self.out_proj(_swapped(mixed.unflatten(0, (batch, length))).contiguous())

    @property
    def _weights(self) -> Weights:
        return Weights(self.conv1d[:, 0], self.A_log, self.dt_bias)

    def _mix(self, tokens: Projected, bounds: Tensor) -> Tensor:
        """Return `[t, h, v]` for whole rows, which begin and end at `bounds`."""
        if delta_chunks.suits(tokens.inputs, self._key_width, self._value_width):
            if delta_chunks.is_installed():
                return delta_chunks.mix_in_chunks(tokens, self._weights, self._key_width, bounds)
            _suggest_kernels()
        return mix_in_torch(tokens, self._weights, self._key_width, bounds.diff().tolist())[0]

    def _continue(self, tokens: Projected, context: Context) -> Tensor:
        """Take a step of Megatron's engine, which gives each request a slot for its state."""
        number = self.layer_number - get_transformer_layer_offset(self.config)
        cache, metadata = State(*context.mamba_states_cache(number)), context.mamba_metadata
        step = context.padded_batch_dimensions
        slots = metadata.batch_indices_decode
        if step.prefill_req_count:
            prompts = metadata.batch_indices_prefill.long()
            slots = torch.cat([slots, prompts]) if step.decode_req_count else prompts
        bounds, _ = context.cu_query_lengths()
        rows = Rows(bounds[:-1], bounds[1:], slots, slots)
        if step.prefill_req_count and metadata.intermediate_count:
            index = context.layer_map[number - 1]
            into = State(
                metadata.intermediate_conv_out[index], metadata.intermediate_ssm_out[index]
            )
            advance(tokens, self._weights, _prefixes_to_cache(rows, context), cache, into)
        return advance(tokens, self._weights, rows, cache, cache)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> Any:
        shards = make_sharded_tensors_for_checkpoint(
            dict(self.named_parameters(recurse=False)),
            prefix,
            {"conv1d": 0, "A_log": 0, "dt_bias": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )
        for name, layer in self.named_children():
            shards |= sharded_state_dict_default(
                layer, f"{prefix}{name}.", sharded_offsets, metadata, tp_group=self.tp_group
            )
        return shards


def _swapped(tensor: Tensor) -> Tensor:
    """Exchange the first two dimensions.

    A transpose would give a dimension of size 1 an odd stride, here and in the gradient. Torch 2.11
    then multiplies by a frozen weight one token at a time.
    """
    first, second, width = tensor.shape
    return tensor.reshape(second, first, width) if 1 in (first, second) else tensor.transpose(0, 1)


def _prefixes_to_cache(rows: Rows, context: Context) -> Rows:
    """Return the starts of prompts, up to the places where the prefix cache asks for a state."""
    metadata, decoding = context.mamba_metadata, context.batch_dimensions.decode_req_count
    counts = torch.tensor(metadata.per_request_intermediate_counts)
    chosen = to_device(decoding + torch.repeat_interleave(counts))
    # The engine counts these from the first prompt, which follows the decoding rows' tokens.
    ends = metadata.intermediate_abs_positions[: len(chosen)] + decoding
    targets = torch.arange(len(chosen), device=chosen.device)
    return Rows(rows.firsts[chosen], ends, rows.sources[chosen], targets)


@functools.cache
def _suggest_kernels() -> None:
    remark("Gated DeltaNet runs in plain torch. For its kernels: pip install 'nla-megatron[fla]'")
