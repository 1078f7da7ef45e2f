"""What a user decides about an RL run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nla_megatron.data.precedence import Overrides
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.models.lora_settings import LoraOptions
from nla_megatron.runtime.alarm import SAVE_MINUTES
from nla_megatron.runtime.layout import Layout


@dataclass(frozen=True, kw_only=True)
class RlSettings:
    """None means a default that suits the run. `cli/rl.py` says what each one is."""

    verbalizer: str
    reconstructor: str
    data: str
    save: Path
    valid_data: str | None = None
    adapter_base: str | None = None

    global_batch_size: int = 128
    group_size: int = 8
    max_new_tokens: int = 256
    train_iters: int | None = None
    lr: float | None = None
    reconstructor_lr: float | None = None
    kl_coef: float = 0.01
    length_penalty: float = 0.0
    reward: str | None = None
    max_logprob_gap: float | None = None
    seed: int = 1234

    eval_interval: int = 20
    eval_rows: int = 256
    save_interval: int | None = None
    save_minutes: float = SAVE_MINUTES

    layout: Layout = field(default_factory=Layout)
    overrides: Overrides = field(default_factory=Overrides)
    lora: LoraOptions = field(default_factory=LoraOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)
    recompute: bool = False
    optimization: dict[str, Any] = field(default_factory=dict)
    """Any other field of both halves' `Optimization`."""
    logger: dict[str, Any] = field(default_factory=dict)
    """Fields of Megatron's `LoggerConfig`, for TensorBoard and W&B."""

    @property
    def rollouts(self) -> int:
        """In one step."""
        return self.global_batch_size * self.group_size
