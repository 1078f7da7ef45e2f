"""Training step by step, on a model that something else may run between the steps."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.training.models.dist_utils import (
    prepare_existing_model_chunks_for_distributed_training,
)

from nla_megatron.compat.optimizer_seams import fuse_steps_without_apex, step_if_finite
from nla_megatron.compat.repairs import repair_optimizer
from nla_megatron.compat.types import Model, Optimizer
from nla_megatron.console import silenced
from nla_megatron.errors import InputError
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.ranks import use_layout
from nla_megatron.training.objectives import Objective
from nla_megatron.training.optimization import Optimization
from nla_megatron.training.passes import run_pass, set_to_train


class Learner:
    """A model with Megatron's DDP, optimizer and schedule. The weights change in place."""

    def __init__(self, model: Model, settings: Optimization) -> None:
        config = model.config
        if config.fp16:
            raise InputError("steps in fp16 would need loss scaling. Use --bf16 or --nla-fp32.")
        self._model, self._settings = model, settings
        fuse_steps_without_apex()
        sharded = {"use_distributed_optimizer": settings.use_distributed_optimizer}
        with set_to_train(model), silenced():
            [self._wrapped] = prepare_existing_model_chunks_for_distributed_training(
                [model],
                config,
                model.pg_collection,
                ddp_config=DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharded),
                mixed_precision_wrapper=None,  # the model has its precision already
            )
            names = "lr min_lr adam_beta1 adam_beta2 weight_decay clip_grad".split()
            adam = {name: getattr(settings, name) for name in names} | sharded
            precision = {"bf16": config.bf16, "params_dtype": config.params_dtype}
            self.optimizer = get_megatron_optimizer(
                OptimizerConfig(**adam, **precision), [self._wrapped]
            )
            self.schedule = _schedule(self.optimizer, settings)

    def step(
        self,
        samples: Sequence[Sample],
        objective: Objective,
        check: Callable[[dict[str, float]], None] | None = None,
    ) -> dict[str, float]:
        """Update the weights once, and return the objective's figures and `grad_norm`.

        Every rank passes the whole batch, and gets the figures. Replicas share the work. If
        `grad_norm` is not finite, the weights and the optimizer are left as they were. So
        they are if `check`, which is shown the figures first, raises.
        """
        figures = self.backward(samples, objective)
        if check:
            check(figures)
        return figures | {"grad_norm": self.update()}

    def backward(self, samples: Sequence[Sample], objective: Objective) -> dict[str, float]:
        """The first half of `step`: find the gradients, and return the objective's figures."""
        self._wrapped.zero_grad_buffer()
        self.optimizer.zero_grad()
        size = self._settings.micro_batch_size
        return run_pass(self._wrapped, samples, objective, size, backward=True)

    def update(self) -> float:
        """The second half: apply the gradients if they are finite, and return their norm."""
        use_layout(self._model.config)
        grad_norm = step_if_finite(self.optimizer)
        if math.isfinite(grad_norm):
            self.schedule.step(increment=1)
        return grad_norm

    def save(self, folder: Path, keep: Callable[[str], bool], **more: Any) -> None:
        """Write the weights whose names `keep` accepts and the optimizer, as Megatron would."""
        steps = self.schedule.num_steps
        state = self._state(keep, with_optimizer=steps > 0, is_loading=False)
        with silenced():
            schedule = {"steps": steps, "rates": self._rates()}
            dist_checkpointing.save(state | {"schedule": schedule} | more, str(folder))

    def load(self, folder: Path, keep: Callable[[str], bool]) -> None:
        """Go on from what `save` wrote under any layout, with this one's `Optimization`."""
        saved, rates = (
            dist_checkpointing.load_common_state_dict(str(folder))["schedule"],
            self._rates(),
        )
        with silenced():
            self._set_rates(saved["rates"])  # Megatron finds a saved parameter group by its rates
            wanted = self._state(keep, with_optimizer=saved["steps"] > 0, is_loading=True)
            state = dist_checkpointing.load(wanted, str(folder))
            self._model.load_state_dict(state["model"], strict=False)
            if "optimizer" in state:
                self.optimizer.load_state_dict(state["optimizer"])
        self._set_rates(rates)
        self.schedule.step(increment=saved["steps"])

    def _rates(self) -> dict[str, float]:
        return {"max_lr": self._settings.lr, "min_lr": self._settings.min_lr}

    def _set_rates(self, rates: dict[str, float]) -> None:
        for group in self.optimizer.param_groups:
            group.update(rates)

    def _state(
        self, keep: Callable[[str], bool], *, with_optimizer: bool, is_loading: bool
    ) -> dict[str, Any]:
        """Before its first step, the optimizer has no state."""
        use_layout(self._model.config)
        metadata = {
            "dp_cp_group": self._model.pg_collection.dp_cp,
            "distrib_optim_sharding_type": "fully_reshardable",
            "chained_optim_avoid_prefix": True,
        }
        weights = self._model.sharded_state_dict(metadata=metadata)
        state = {"model": {name: weights[name] for name in filter(keep, weights)}}
        if not with_optimizer:
            return state
        repair_optimizer()
        moments = self.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
        return state | {"optimizer": moments}


def _schedule(optimizer: Optimizer, settings: Optimization) -> OptimizerParamScheduler:
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=settings.lr,
        min_lr=settings.min_lr,
        lr_warmup_steps=settings.lr_warmup_iters,
        lr_decay_steps=settings.train_iters,
        lr_decay_style=settings.lr_decay_style,
        start_wd=settings.weight_decay,
        end_wd=settings.weight_decay,
        wd_incr_steps=settings.train_iters,
        wd_incr_style="constant",
    )
