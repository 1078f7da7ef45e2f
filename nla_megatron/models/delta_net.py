"""Gated DeltaNet, which takes attention's place in a block.

Megatron's own does not build without a GPU library, and takes neither shared prompts nor a prefix
cache. Shapes: t tokens of all rows, r rows, h value heads of this rank, k and v their widths.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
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
from nla_megatron.errors import InputError
from nla_megatron.kernels.delta_rule import causal_convolution, delta_rule
from nla_megatron.models.causal_attention import SharedPacking


class State(NamedTuple):
    """All that some rows remember of their past."""

    recent: Tensor
    """`[r, w - 1, channels]`: the last inputs of the convolution."""
    memory: Tensor
    """`[r, h, k, v]`."""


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
        tokens = projected.transpose(0, 1).flatten(0, 1)
        if inference_context is not None:
            mixed = self._continue(tokens, inference_context)
        elif isinstance(rows := packed_seq_params, SharedPacking):
            # The projections are most of the work, and only the recurrence is repeated.
            mixed, _ = self.mix(tokens[rows.keys], rows.key_bounds.diff().tolist())
            left_out = (rows.key_bounds - rows.query_bounds)[1:]
            own = torch.repeat_interleave(left_out, rows.query_bounds.diff(), output_size=length)
            mixed = mixed[own + torch.arange(length, device=own.device)]
        else:
            lengths = rows.cu_seqlens_q.diff().tolist() if rows else [length] * batch
            mixed, _ = self.mix(tokens, lengths)
        return self.out_proj(mixed.unflatten(0, (batch, length)).transpose(0, 1).contiguous())

    def mix(
        self, tokens: Tensor, lengths: Sequence[int], start: State | None = None
    ) -> tuple[Tensor, State]:
        """Return `[t, h * v]` for rows of the input projection, and the state at each one's end."""
        by_group = tokens.unflatten(1, (self._groups, -1))
        inputs, gate, strength, decay = (x.flatten(1) for x in by_group.split(self._widths, -1))
        recent, memory = start or (None, None)
        inputs, recent = causal_convolution(inputs, self.conv1d[:, 0], lengths, recent)
        widths = [self._key_width, self._key_width, self._widths[1]]
        query, key, value = F.silu(inputs).unflatten(1, (self._groups, -1)).split(widths, -1)
        query, key = (_unit(x).repeat_interleave(self._heads_of_group, 1) for x in (query, key))
        output, memory = delta_rule(
            query * self._key_width**-0.5,
            key,
            value.reshape(len(tokens), -1, self._value_width),
            -self.A_log.float().exp() * F.softplus(decay.float() + self.dt_bias),
            strength.sigmoid(),
            lengths,
            memory,
        )
        # Each rank has other heads, so the gradients of the one gain are summed over the ranks.
        gain = tensor_parallel.copy_to_tensor_model_parallel_region(self.out_norm, self.tp_group)
        output = F.rms_norm(output, gain.shape, gain.float(), self.config.layernorm_epsilon)
        return (output.flatten(1) * F.silu(gate.float())).to(tokens.dtype), State(recent, memory)

    def _continue(self, tokens: Tensor, context: Context) -> Tensor:
        """Take a step of Megatron's engine, which gives each request a slot for its state."""
        number = self.layer_number - get_transformer_layer_offset(self.config)
        active = slice(context.paused_request_count, context.total_request_count)
        lengths, metadata = context.request_query_lengths[active].tolist(), context.mamba_metadata
        slots = to_device(metadata.request_to_mamba_state_idx[active].long())
        cache = State(*context.mamba_states_cache(number))
        start = State(cache.recent[slots], cache.memory[slots])
        mixed, (cache.recent[slots], cache.memory[slots]) = self.mix(
            tokens[: sum(lengths)], lengths, start
        )
        if context.batch_dimensions.prefill_req_count and metadata.intermediate_count:
            index, count = context.layer_map[number - 1], metadata.intermediate_count
            recent, memory = self._states_to_cache(tokens, lengths, start, context)
            metadata.intermediate_conv_out[index, :count] = recent
            metadata.intermediate_ssm_out[index, :count] = memory
        return F.pad(mixed, (0, 0, 0, len(tokens) - len(mixed)))

    def _states_to_cache(
        self, tokens: Tensor, lengths: list[int], start: State, context: Context
    ) -> State:
        """Return the states inside prompts, at the places where the prefix cache asks for them."""
        metadata, decoding = context.mamba_metadata, context.batch_dimensions.decode_req_count
        counts = metadata.per_request_intermediate_counts
        rows = [decoding + prompt for prompt, count in enumerate(counts) for _ in range(count)]
        # The engine counts these from the first prompt, which follows the decoding rows' tokens.
        ends = (metadata.intermediate_abs_positions[: len(rows)] + decoding).tolist()
        firsts = list(accumulate(lengths, initial=0))
        prefixes = [tokens[firsts[row] : end] for row, end in zip(rows, ends, strict=True)]
        start = State(start.recent[rows], start.memory[rows])
        return self.mix(torch.cat(prefixes), list(map(len, prefixes)), start)[1]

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


def _unit(heads: Tensor) -> Tensor:
    heads = heads.float()
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
