"""One run of `train`: defaults for fine-tuning, a folder that is safe, and a user who is told."""

import contextlib
from argparse import Namespace
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from nla_megatron.compat.run_seams import evaluating_on
from nla_megatron.console import is_first_rank, say
from nla_megatron.data.atomic import check_writable
from nla_megatron.data.checkpoint_folder import TRACKER, holds_checkpoint
from nla_megatron.errors import InputError
from nla_megatron.models.megatron_args import is_default, set_defaults
from nla_megatron.training.attach import evaluation_batch
from nla_megatron.training.commentary import Commentary
from nla_megatron.training.continuation import Continuation
from nla_megatron.training.job import Job, open_job
from nla_megatron.training.megatron_log import keeping_log
from nla_megatron.training.pretrain import run_pretrain
from nla_megatron.training.safekeeping import Safekeeping
from nla_megatron.training.training_flags import job_settings, step_to_resume

MOST_EVAL_ITERS = 20
EVALUATIONS = 10


def train(args: Namespace) -> None:
    if not args.nla_data:
        raise InputError("there is nothing to train on. Pass --nla-data PATH.")
    if not args.nla_save_minutes > 0:
        raise InputError(f"--nla-save-minutes is {args.nla_save_minutes}, and must be above 0.")
    folder = Path(args.save) if args.save else None
    for output in (folder, args.tensorboard_dir):
        if output and is_first_rank():
            check_writable(Path(output, TRACKER))
    if holds_checkpoint(folder):
        _resume_rather_than_overwrite(args)
    job = replace(open_job(job_settings(args)), counts_valid_once=True)
    ends_on_all_rows = is_default(args, "eval_iters")
    steps, taken = _set_defaults(args, job), step_to_resume(args)
    if taken is not None and not args.skip_train:
        if taken >= steps:
            say(
                f"no step is left: {args.load} has taken {taken:,} of {steps:,}. To go on, raise "
                "--train-iters and add --override-opt-param-scheduler."
            )
            return
        say(f"resuming from {args.load}, after step {taken:,}")

    def batches(is_the_last: bool) -> int:
        whole = -(-len(job.valid.numbers) // evaluation_batch(args)) if job.valid else 0
        return whole if is_the_last and ends_on_all_rows else min(whole, args.eval_iters)

    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_log(folder, verbose=args.nla_verbose))
        stack.enter_context(evaluating_on(batches))
        callbacks: list[Any] = [Commentary(job, folder)]
        if taken is not None:
            callbacks.insert(0, continuation := Continuation(args, taken))
            stack.enter_context(continuation.loading())
        if folder:
            callbacks.append(safekeeping := Safekeeping(args))
            stack.enter_context(safekeeping.watching())
        run_pretrain(args, job, callbacks)


def _set_defaults(args: Namespace, job: Job) -> int:
    """Return the run's number of steps."""
    if torch.cuda.is_available() and not (args.fp16 or args.nla_fp32):
        args.bf16 = True
    args.dist_ckpt_optim_fully_reshardable = True  # so that it resumes under any layout
    set_defaults(args, micro_batch_size=8, lr=1e-4 if job.adapters else 1e-5, log_interval=10)
    model_ranks = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
    replicas = args.world_size // (model_ranks * args.context_parallel_size)
    batch = args.global_batch_size or args.micro_batch_size * replicas
    if not args.train_samples:
        set_defaults(args, train_iters=-(-len(job.train.numbers) // batch))
    steps = args.train_samples // batch if args.train_samples else args.train_iters
    if job.valid:
        set_defaults(args, eval_iters=min(-(-len(job.valid.numbers) // batch), MOST_EVAL_ITERS))
        # A held-out batch is read twice, which costs two thirds of a step.
        interval = max(steps // EVALUATIONS, 4 * min(args.eval_iters, MOST_EVAL_ITERS), 1)
        # Megatron evaluates at the end in any case, and would do it twice.
        set_defaults(args, eval_interval=next(n for n in count(interval) if n > steps or steps % n))
    return steps


def _resume_rather_than_overwrite(args: Namespace) -> None:
    if args.load and Path(args.load).resolve() != Path(args.save).resolve():
        raise InputError(
            f"--save {args.save} already holds a checkpoint, which a run from --load {args.load} "
            "would overwrite. Drop --load to resume it, or save elsewhere."
        )
    args.load = args.save
