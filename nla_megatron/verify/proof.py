"""Two steps of the real `pretrain()` for each mode: one as it is, and one as the control."""

import copy
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext

from nla_megatron.compat.types import Model
from nla_megatron.console import say, silenced
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.flags import lora_from
from nla_megatron.injection.plan import Mode
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.megatron_args import flag_of
from nla_megatron.runtime.ranks import forget_layouts
from nla_megatron.training.job import Job
from nla_megatron.training.pretrain import run_pretrain
from nla_megatron.training.sample_stream import Batch, Rows
from nla_megatron.verify.gradient_errors import errors
from nla_megatron.verify.reference import Reference, compute_reference
from nla_megatron.verify.small_family import own_layers_of, take_family
from nla_megatron.verify.toy_problem import (
    SCALE,
    SHALLOW,
    drop_the_real_run,
    fill_weights,
    make_samples,
    shape_problem,
)
from nla_megatron.verify.verdict import Result
from nla_megatron.weights.lora_checkpoint import LoraRecord

TOLERANCE = 1e-5
BF16_TOLERANCE = 5e-2

_UNCHECKABLE = """fp16 fp8 fp4 use_megatron_fsdp use_torch_fsdp2 freeze_all_layers spec
multi_latent_attention experimental_attention_variant moe_num_hash_layers""".split()
"""Each has no gradients to read, no bound on their error, or no form in the reference."""


def verify(args: Namespace, forward_step: Callable[..., Any] | None = None) -> list[Result]:
    """Compare the layout in `args` with one rank. `forward_step` replaces the built-in one."""
    for name in _UNCHECKABLE:
        if getattr(args, name):
            raise InputError(f"verify cannot compare gradients under {flag_of(name)}. Drop it.")
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Transformer Engine uses TF32 whatever torch says
    if family := own_layers_of(args.nla_hf_model):
        say(f"verify uses a small {family['model_type']} model, like {args.nla_hf_model}")
        args.nla_hf_model = None
        args.typed_flags = [name for name in args.typed_flags if name != "nla_hf_model"]
    drop_the_real_run(args, has_family=bool(family))
    shape_problem(args)
    architecture = take_family(args, family) if family else Architecture.of_run(vars(args))
    if args.transformer_impl != "local" and args.context_parallel_size > 1:
        args.bf16 = True  # its attention has no fp32 form under context parallelism
    vars(args).update(train_iters=2, lr=0.0, clip_grad=0.0, num_workers=0)
    modes: list[Mode] = [args.nla_mode] if args.nla_mode else ["replace", "add"]
    return [_verify_mode(copy.deepcopy(args), architecture, mode, forward_step) for mode in modes]


def _verify_mode(
    args: Namespace, architecture: Architecture, mode: Mode, forward_step: Any
) -> Result:
    layer = args.nla_inject_layer
    if layer is None:
        # Halfway: in a pipeline, a stage that never sees the tokens. But some later layer must
        # mix positions, or no loss would depend on the site.
        layer = min(architecture.blocks // 2, architecture.last_mixing_block - 1)
    scale = SCALE if mode == "replace" else None
    sidecar = Sidecar(mode=mode, inject_layer=layer, injection_scale=scale)
    samples = make_samples(args)
    rows = Rows(samples, range(len(samples)), max(len(sample.sites) for sample in samples))
    lora = lora_from(args, architecture)
    with silenced():
        probe = _Probe(args, compute_reference(args, samples, sidecar, lora))
        forget_layouts()
        adapters = LoraRecord(lora, base="", base_checksum="") if lora else None  # never saved
        job = Job(sidecar, rows, None, args.seq_length, adapters=adapters)
        run_pretrain(args, job, [probe], lambda step: probe.around(forward_step or step))
    forget_layouts()
    title = "replace mode" if mode == "replace" else f"add mode at block {layer}"
    title += ", with LoRA" * bool(lora)
    errors, control = probe.steps
    if not args.bf16:
        return Result(f"{title} (fp32)", errors, control, TOLERANCE)
    # Every block rounds the residual stream anew.
    tolerance = BF16_TOLERANCE * max(1.0, args.num_layers / SHALLOW) ** 0.5
    return Result(f"{title} (bf16)", errors, control, tolerance)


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
        def step(data_iterator: Iterator[Batch], model: Model) -> Any:
            batch = next(data_iterator)
            if self.steps:
                batch = batch | {"nla_slots": batch["nla_slots"].roll(1, dims=1)}
            return forward_step(iter([batch]), model)

        return step
