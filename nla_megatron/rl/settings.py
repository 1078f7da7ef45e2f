"""What a user decides about an RL run. Each default stands here, and `--help` shows it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nla_megatron.data.precedence import Overrides
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.runtime.alarm import SAVE_MINUTES
from nla_megatron.runtime.layout import Layout

LR, LORA_LR = 1.41e-5, 1e-4
GAP_LIMITS = {torch.bfloat16: 0.1, torch.float32: 0.01}
"""Rounding gives a `logprob_gap` of about 0.02 in bf16, and a lost vector 0.2 or more."""
LENGTH_MARGIN = 64
"""The length penalty starts so many tokens before the limit."""
MAX_REQUESTS = {"cuda": 1024, "cpu": 128}


@dataclass(frozen=True, kw_only=True)
class RlSettings:
    """The flags of `rl`, without their `nla_`. None means a default that depends on the run."""

    verbalizer: str
    reconstructor: str
    data: str
    save: Path
    valid_data: str | None = None
    adapter_base: str | None = None

    global_batch_size: int = 128
    group_size: int = 8
    max_new_tokens: int = 256
    shortest_cut: int | None = None
    train_iters: int | None = None
    minutes: float | None = None
    lr: float | None = None
    reconstructor_lr: float | None = None
    kl_coef: float = 0.01
    length_penalty: float = 0.0
    unsupported_penalty: float = 0.0
    reward: str | None = None
    max_logprob_gap: float | None = None
    patience: int = 10
    seed: int = 1234

    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: Sequence[str] | None = None
    continue_adapters: bool = False

    eval_interval: int = 20
    eval_rows: int = 256
    save_interval: int | None = None
    save_minutes: float = SAVE_MINUTES

    layout: Layout = field(default_factory=Layout)
    overrides: Overrides = field(default_factory=Overrides)
    engine: EngineOptions = field(default_factory=EngineOptions)
    recompute: bool = False
    optimization: dict[str, Any] = field(default_factory=dict)
    """Any other field of both halves' `Optimization`."""
    logger: dict[str, Any] = field(default_factory=dict)
    """Fields of Megatron's `LoggerConfig`, for TensorBoard and W&B."""

    @property
    def trains_adapters(self) -> bool:
        return self.continue_adapters or self.lora_rank is not None

    @property
    def rollouts(self) -> int:
        """In one step."""
        return self.global_batch_size * self.group_size
