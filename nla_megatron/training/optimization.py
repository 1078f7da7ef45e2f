"""How a `Learner` changes its weights."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Optimization:
    """AdamW and its schedule, under Megatron's names."""

    lr: float
    train_iters: int
    micro_batch_size: int = 8
    lr_warmup_iters: int = 0
    lr_decay_style: str = "constant"
    min_lr: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    weight_decay: float = 0.0
    clip_grad: float = 1.0
    use_distributed_optimizer: bool = False
