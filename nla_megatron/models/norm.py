"""A torch norm that, unlike Megatron's own, works under sequence parallelism."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nla_megatron.compat.layer_seams import mark_parameter
from nla_megatron.compat.types import Config
from nla_megatron.kernels.rms_norm import rms_norm


def normalize(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, zero_centered: bool
) -> Tensor:
    """LayerNorm, or with no `bias` RMSNorm."""
    if bias is None and hidden.is_cuda and torch.is_inference_mode_enabled():
        return rms_norm(hidden, weight, eps=eps, zero_centered=zero_centered)
    # In half precision, 1 + weight would round most of the weight away.
    gain = 1 + weight.float() if zero_centered else weight
    values = hidden.to(gain.dtype)
    if bias is None:
        return F.rms_norm(values, gain.shape, gain, eps).to(weight.dtype)
    return F.layer_norm(values, gain.shape, gain, bias.to(gain), eps).to(weight.dtype)


class Norm(nn.Module):
    """LayerNorm or RMSNorm, as `config.normalization` says."""

    returns_residual = False

    def __init__(self, config: Config, hidden_size: int, eps: float = 1e-5, **unused: Any) -> None:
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
        return normalize(
            hidden, self.weight, self.bias, eps=self.eps, zero_centered=self.zero_centered
        )


class StandaloneNorm(Norm):
    """A norm that Transformer Engine keeps as a module, with a checkpoint entry that it expects."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        pass
