"""`--nla-inject` for a pretrain script."""

import contextlib
import functools
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nla_megatron.compat import pretrain_seams as seams
from nla_megatron.compat.repairs import repair_pretrain, skip_dataset_helpers
from nla_megatron.errors import InputError
from nla_megatron.models.lora_settings import is_trained
from nla_megatron.models.megatron_args import (
    changed_flags,
    fit_to_machine,
    forget_parser,
    megatron_parser,
    typed_in,
)
from nla_megatron.runtime.failure import fail
from nla_megatron.training.attach import attach, fit_to_job, saving_sidecar
from nla_megatron.training.evaluation import with_shuffled_control, without_false_perplexities
from nla_megatron.training.job import Job, open_job
from nla_megatron.training.script_step import with_injection
from nla_megatron.training.training_flags import (
    add_arguments,
    refuse_strays,
    refuse_unsupported,
)
from nla_megatron.weights.lora_checkpoint import LoraRecord


class Plugin:
    """Follows one process through Megatron: from its flags, into `pretrain()`, to each save."""

    def __init__(self) -> None:
        self.args = Namespace()
        self.job: Job | None = None
        self.attached = False

    def parsed(self, args: Namespace) -> None:
        self.args, self.job, self.attached = args, None, False
        # What a script has set by itself counts as typed too.
        args.typed_flags = sorted(
            {*typed_in(megatron_parser(), sys.argv[1:]), *changed_flags(args)}
        )
        if not args.nla_inject:
            refuse_strays(args)
            if not torch.cuda.is_available():
                fit_to_machine(args)
            return
        sys.excepthook = lambda kind, error, trace: fail(error)
        fit_to_machine(args)
        if args.nla_data:  # a server's script has none
            refuse_unsupported(args)
            self.job = open_job(args)
            if self.job.is_reconstructor:
                raise InputError("a reconstructor needs the built-in script: -m nla_megatron train")
            fit_to_job(args, self.job)
        elif args.load and LoraRecord.load(Path(args.load)):
            raise InputError(
                f"{args.load} holds only adapters, and Megatron would load no base under them. "
                "Use `nla-megatron serve`, or a model from `nla-megatron convert --merge`."
            )

    def pretrain(self, call: seams.Call) -> None:
        if self.job and not self.attached:
            call["forward_step_func"] = with_injection(call["forward_step_func"])
            self.attach(self.job, self.args, call)

    def attach(self, job: Job, args: Namespace, call: seams.Call) -> None:
        skip_dataset_helpers()
        attach(job, args, call)
        self.args, self.job, self.attached = args, job, True

    def check_attached(self) -> None:
        if self.attached or not getattr(self.args, "nla_inject", "--nla-inject" in sys.argv):
            return
        if self.job is None and vars(self.args):
            raise InputError("--nla-inject needs the data to inject. Pass --nla-data PATH.")
        raise InputError(
            "--nla-inject would inject nothing here. It needs a script that takes its settings "
            "from flags, not --yaml-cfg, and trains with Megatron's pretrain()."
        )

    def evaluate(self, schedule: Any, call: seams.Call) -> Any:
        return with_shuffled_control(schedule, call) if self.attached else schedule(**call)

    def report(self, line: str) -> str:
        return without_false_perplexities(line) if self.attached else line

    def checkpoint_filter(self) -> Callable[[str], bool] | None:
        if self.job and self.job.adapters and self.job.architecture:
            return functools.partial(is_trained, architecture=self.job.architecture)
        return None

    def saving(self) -> contextlib.AbstractContextManager[None]:
        if self.job and self.args.save:
            return saving_sidecar(self.job, Path(self.args.save))
        return contextlib.nullcontext()


@functools.cache
def install() -> Plugin:
    plugin = Plugin()
    repair_pretrain()
    seams.on_parser(add_arguments)
    forget_parser()
    seams.before_validation(plugin.parsed)
    seams.before_pretrain(plugin.pretrain)
    seams.before_model_set_up(plugin.check_attached)
    seams.around_evaluation_step(plugin.evaluate)
    seams.edit_reports(plugin.report)
    seams.around_save(plugin.saving)
    seams.filter_checkpoints(plugin.checkpoint_filter)
    return plugin
