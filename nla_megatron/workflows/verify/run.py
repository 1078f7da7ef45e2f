"""Two steps of the real `pretrain()` for each mode: one as it is, and one as the control."""

import copy
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext

from nla_megatron.console import say, silenced
from nla_megatron.errors import InputError
from nla_megatron.formats.sidecar import Sidecar
from nla_megatron.injection.plan import Mode
from nla_megatron.runtime.arguments import flag_of, is_default, megatron_parser
from nla_megatron.runtime.layout import forget_layout
from nla_megatron.training.dataset import Batch, Rows
from nla_megatron.training.job import Job
from nla_megatron.training.pretrain import run_pretrain
from nla_megatron.workflows.verify.compare import errors
from nla_megatron.workflows.verify.problem import SCALE, fill_weights, make_samples, shape_problem
from nla_megatron.workflows.verify.reference import Reference, compute_reference
from nla_megatron.workflows.verify.report import Result

TOLERANCE = 1e-5
BF16_TOLERANCE = 5e-2

_UNCHECKABLE = ("fp16", "fp8", "fp4", "use_megatron_fsdp", "use_torch_fsdp2")
_OF_A_REAL_RUN = """load save pretrained_checkpoint nla_data nla_valid_data nla_hf_model
nla_freeze_embeddings seq_length micro_batch_size global_batch_size train_samples min_lr
lr_warmup_fraction lr_warmup_iters lr_warmup_samples tensorboard_dir wandb_project""".split()


def verify(args: Namespace, forward_step: Callable[..., Any] | None = None) -> list[Result]:
    """Compare the layout in `args` with one rank. `forward_step` replaces the built-in one."""
    for name in _UNCHECKABLE:
        if getattr(args, name):
            raise InputError(f"verify cannot compare gradients under {flag_of(name)}. Drop it.")
    if ignored := [name for name in _OF_A_REAL_RUN if not is_default(args, name)]:
        say(f"verify makes its own model and data, and ignores {' '.join(map(flag_of, ignored))}")
        vars(args).update({name: megatron_parser().get_default(name) for name in ignored})
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Transformer Engine uses TF32 whatever torch says
    if args.transformer_impl != "local" and args.context_parallel_size > 1:
        args.bf16 = True  # its attention has no fp32 form under context parallelism
    shape_problem(args)
    vars(args).update(train_iters=2, lr=0.0, clip_grad=0.0, num_workers=0)
    modes: list[Mode] = [args.nla_mode] if args.nla_mode else ["replace", "add"]
    return [_verify_mode(copy.deepcopy(args), mode, forward_step) for mode in modes]


def _verify_mode(args: Namespace, mode: Mode, forward_step: Any) -> Result:
    layer = args.nla_inject_layer
    if layer is None:
        # Halfway: in a pipeline, a stage that never sees the tokens. But some later layer must
        # mix positions, or no loss would depend on the site.
        layers = (args.hybrid_layer_pattern or "*" * args.num_layers).replace("|", "")
        layer = min(len(layers) // 2, len(layers.rstrip("-E")) - 2)
    scale = SCALE if mode == "replace" else None
    sidecar = Sidecar(mode=mode, inject_layer=layer, injection_scale=scale)
    samples = make_samples(args)
    rows = Rows(samples, range(len(samples)), max(len(sample.sites) for sample in samples))
    with silenced():
        probe = _Probe(args, compute_reference(args, samples, sidecar))
        forget_layout()
        job = Job(sidecar, rows, None, args.seq_length)
        run_pretrain(args, job, [probe], lambda step: probe.around(forward_step or step))
    forget_layout()
    title = "replace mode" if mode == "replace" else f"add mode at block {layer}"
    errors, control = probe.steps
    precision, tolerance = ("bf16", BF16_TOLERANCE) if args.bf16 else ("fp32", TOLERANCE)
    return Result(f"{title} ({precision})", errors, control, tolerance)


class _Probe(Callback):
    """Sets the weights, reads the gradients after each step, and misplaces the second's plan."""

    def __init__(self, args: Namespace, reference: Reference) -> None:
        self._args, self._reference = args, reference
        self.steps: list[dict[str, float]] = []

    def on_data_init_start(self, context: CallbackContext) -> None:
        fill_weights(unwrap_model(context.model), self._args.params_dtype)
        context.optimizer.reload_model_params()

    def on_train_step_end(self, context: CallbackContext) -> None:
        loss = context.loss_dict["lm loss"].item() if context.loss_dict else None
        self.steps.append(errors(context.model, loss, self._reference))

    def around(self, forward_step: Callable[..., Any]) -> Callable[..., Any]:
        def step(data_iterator: Iterator[Batch], model: Any) -> Any:
            batch = next(data_iterator)
            if self.steps:
                batch = batch | {"nla_slots": batch["nla_slots"].roll(1, dims=1)}
            return forward_step(iter([batch]), model)

        return step
