"""What a Gemma 4 block does after its MLP, and the second embedding that the small ones have."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from nla_megatron.compat.layer_seams import mark_parameter
from nla_megatron.compat.types import Config
from nla_megatron.models.norm import Norm


class BlockEnd(MegatronModule):
    """Stands in for the MLP's bias-dropout-add, since that is shown the residual stream too."""

    scalar: Tensor

    def __init__(self, config: Config, number: int, token_width: int) -> None:
        super().__init__(config)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        self.tp_group, self.norm = groups.tp, _norm(config)
        self.sparse = Experts(config, number, groups) if config.num_moe_experts else None
        self.token = TokenInput(config, token_width) if token_width else None
        self.register_buffer("scalar", torch.ones(1))

    def forward(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        return self._join

    def _join(self, mlp: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
        branch, _ = mlp
        with torch.set_grad_enabled(branch.requires_grad):  # Megatron switches them on here
            branch = self.sparse(branch, residual) if self.sparse else branch
            hidden = residual + F.dropout(self.norm(branch), dropout, self.training)
            return (self.token(hidden) if self.token else hidden) * self.scalar


class Experts(MegatronModule):
    """They work beside the dense MLP, and their router has a norm of its own."""

    def __init__(self, config: Config, number: int, groups: ProcessGroupCollection) -> None:
        super().__init__(config)
        self.tp_group = groups.tp
        build = get_moe_module_spec(False, config.num_moe_experts, moe_grouped_gemm=False)
        self.moe = build(config=config, pg_collection=groups)
        self.moe.set_layer_number(number + 1)
        self.before, self.after, self.after_dense, self.router_norm = (
            _norm(config) for _ in "1234"
        )
        self.gains = nn.Parameter(torch.ones(config.num_moe_experts))
        mark_parameter(self.gains, sequence_parallel=config.sequence_parallel)

    def forward(self, dense: Tensor, residual: Tensor) -> Tensor:
        routed = self.router_norm(residual) * self.config.hidden_size**-0.5
        router = self.moe.router
        with (
            router.register_forward_pre_hook(lambda _, inputs: (routed, *inputs[1:])),
            router.register_forward_hook(lambda _, inputs, out: (out[0] * self.gains, out[1])),
        ):
            sparse, _ = self.moe(self.before(residual))
        return self.after_dense(dense) + self.after(sparse)


class TokenInput(nn.Module):
    """Adds the block's own embedding of each token, through a gate."""

    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        self.gate = _linear(config, config.hidden_size, width)
        self.out, self.norm = _linear(config, width, config.hidden_size), _norm(config)
        self._embedded: Tensor | None = None

    def receive(self, embedded: Tensor) -> None:
        self._embedded = embedded

    def forward(self, hidden: Tensor) -> Tensor:
        embedded, self._embedded = self._embedded, None
        assert embedded is not None
        gate = F.gelu(self.gate(hidden), approximate="tanh")
        return hidden + self.norm(self.out(gate * embedded))


class BlockEmbeddings(MegatronModule):
    """Each block's embedding of a token: a row of a table, and a projection of the usual one.

    A vector that replaces a marker's embedding is projected too. The row stays the marker's own.
    """

    def __init__(self, config: Config, vocab_size: int, blocks: int, width: int, group: Any):
        super().__init__(config)
        self.tp_group, self._width = group, width
        self.word_embeddings = tensor_parallel.VocabParallelEmbedding(
            vocab_size,
            blocks * width,
            init_method=config.init_method,
            reduce_scatter_embeddings=config.sequence_parallel,
            config=config,
            tp_group=group,
        )
        self.projection = _linear(config, config.hidden_size, blocks * width)
        self.norm = Norm(config, width, config.layernorm_epsilon)

    def forward(self, ids: Tensor, embedded: Tensor) -> tuple[Tensor, ...]:
        """Map `[b, s]` and `[s, b, d]` to `[s, b, width]` for each block."""
        rows = self.word_embeddings(ids)
        rows = rows if self.config.sequence_parallel else rows.transpose(0, 1)
        projected = self.projection(embedded) * self.config.hidden_size**-0.5
        rows, projected = (x.unflatten(-1, (-1, self._width)) for x in (rows, projected))
        return ((rows * self._width**0.5 + self.norm(projected)) * 0.5**0.5).unbind(2)


def _norm(config: Config) -> Norm:
    return Norm(config, config.hidden_size, config.layernorm_epsilon)


def _linear(config: Config, inputs: int, outputs: int) -> nn.Linear:
    """Return a layer that every tensor-parallel rank has whole."""
    layer = nn.Linear(inputs, outputs, bias=False, dtype=config.params_dtype)
    mark_parameter(layer.weight, sequence_parallel=config.sequence_parallel)
    return layer
