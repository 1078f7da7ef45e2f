"""A torch norm that, unlike Megatron's own, works under sequence parallelism."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nla_megatron.compat.layer_seams import mark_parameter


class Norm(nn.Module):
    """LayerNorm or RMSNorm, as `config.normalization` says."""

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **unused: Any) -> None:
        super().__init__()
        self.eps = eps
        self.zero_centered = config.layernorm_zero_centered_gamma
        zeros = torch.zeros(hidden_size, dtype=config.params_dtype)
        self.weight = nn.Parameter(zeros + (0 if self.zero_centered else 1))
        self.bias = nn.Parameter(zeros) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            # Each rank sees a part of the sequence, so Megatron must sum these gradients.
            mark_parameter(parameter, sequence_parallel=config.sequence_parallel)
        mark_parameter(self.weight, is_rmsnorm_weight=self.bias is None)

    def forward(self, hidden: Tensor) -> Tensor:
        # In half precision, 1 + weight would round most of the weight away.
        weight = 1 + self.weight.float() if self.zero_centered else self.weight
        values = hidden.to(weight.dtype)
        if self.bias is None:
            values = F.rms_norm(values, weight.shape, weight, self.eps)
        else:
            values = F.layer_norm(values, weight.shape, weight, self.bias.to(weight), self.eps)
        return values.to(self.weight.dtype)


class StandaloneNorm(Norm):
    """A norm that Transformer Engine keeps as a module, with a checkpoint entry that it expects."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        pass
