"""One run of `train`: its defaults, its folder, and resuming it."""

import contextlib
import time
from argparse import Namespace
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from megatron.core.dist_checkpointing import check_is_distributed_checkpoint, load_common_state_dict

from nla_megatron.compat.patching import Patch
from nla_megatron.compat.run_seams import evaluating_on, resuming_from
from nla_megatron.console import is_first_rank, say
from nla_megatron.data.atomic import check_writable
from nla_megatron.data.checkpoint_folder import holds_checkpoint, iteration_in
from nla_megatron.errors import InputError
from nla_megatron.models.megatron_args import is_typed, set_defaults
from nla_megatron.runtime.pace import Pace
from nla_megatron.training.attach import evaluation_batch
from nla_megatron.training.callback import PANELS, RunCallback
from nla_megatron.training.job import Job, open_job
from nla_megatron.training.megatron_log import keeping_log
from nla_megatron.training.pretrain import run_pretrain
from nla_megatron.training.resuming import how_to_start_anew, step_to_resume
from nla_megatron.training.run_folder import RunFolder, check_origin
from nla_megatron.training.run_log import RunLog
from nla_megatron.training.training_flags import LORA_LR, LR, MICRO_BATCH_SIZE, MOST_EVAL_ITERS

EVALUATIONS = 10


def train(args: Namespace) -> None:
    if not args.nla_data:
        raise InputError("there is nothing to train on. Pass --nla-data PATH.")
    if not args.nla_save_minutes > 0:
        raise InputError(f"--nla-save-minutes is {args.nla_save_minutes}, and must be above 0.")
    if args.nla_minutes and (args.train_samples or args.lr_decay_iters):
        raise InputError(
            "--nla-minutes sets the length. Drop --train-samples and --lr-decay-iters."
        )
    if args.tensorboard_dir and is_first_rank():
        check_writable(Path(args.tensorboard_dir, "events"))
    with RunFolder(Path(args.save)).held() if args.save else contextlib.nullcontext() as folder:
        _run(args, folder)


def _run(args: Namespace, folder: RunFolder | None) -> None:
    began = time.monotonic()
    start = {"load": args.load and str(Path(args.load).resolve())}
    if folder and holds_checkpoint(folder.root):
        _resume_rather_than_overwrite(args, folder)
        start = {}
    job, taken = open_job(args, built_in=True), step_to_resume(args)
    origin = job.train.identity | {"seed": str(args.seed)}
    if not args.skip_train:
        check_origin(args.load, job.record, origin, how_to_start_anew(args.load))
    job = replace(job, record=job.record | start | {"origin": origin})
    log = RunLog(folder.root if folder and not args.skip_train else None, taken or 0, PANELS)
    steps = _set_defaults(args, job, taken or 0)
    pace = Pace(steps, args.nla_minutes, began)
    if args.nla_minutes:  # each start fits the schedule anew
        args.override_opt_param_scheduler = True
    if folder and args.wandb_project and not args.wandb_exp_name:
        set_defaults(args, **folder.wandb_names)

    if taken is not None and not args.skip_train:
        if taken < steps:
            say(f"resuming from {args.load}, after step {taken:,}")
        else:
            say(
                f"no step is left: {args.load} has taken {taken:,} of {steps:,}. To go on, raise "
                "--train-iters and add --override-opt-param-scheduler."
            )
            if not (job.valid and log.records) or taken in log.of("held out"):
                return
            args.skip_train = True  # the run was cut short before its last evaluation

    def batches(is_the_last: bool) -> int:
        whole = -(-len(job.valid.numbers) // evaluation_batch(args)) if job.valid else 0
        takes_all = is_the_last and not is_typed(args, "eval_iters")
        return whole if takes_all else min(whole, args.eval_iters)

    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_log(folder.root if folder else None, verbose=args.nla_verbose))
        stack.enter_context(evaluating_on(batches))
        if taken is not None and not args.skip_train:
            stack.enter_context(_resumed_schedule(args, job, taken))
        callback = stack.enter_context(RunCallback(args, job, folder, log, pace).watching())
        run_pretrain(args, job, [callback])


def _resume_rather_than_overwrite(args: Namespace, folder: RunFolder) -> None:
    """Point the flags at the run in `--save`, if the command is the one that began it."""
    load = args.load and Path(args.load).resolve()
    if load == folder.root.resolve():
        if args.finetune:
            raise InputError(
                f"--finetune would start again at step 1, and overwrite {args.save}. Drop it to "
                "resume that run, or save elsewhere."
            )
    elif load:
        if str(load) != folder.record.get("load") and args.load != folder.record.get("model"):
            raise InputError(
                f"--save {args.save} already holds a checkpoint, which a run from --load "
                f"{args.load} would overwrite. Drop --load to resume it, or save elsewhere."
            )
        # These said how to read the starting model, and the run is past that.
        args.no_load_optim, args.no_load_rng, args.ckpt_step = None, None, None
    # A converted model has taken no step, and has no optimizer to load.
    args.load, args.finetune = args.save, args.finetune and not folder.step


def _set_defaults(args: Namespace, job: Job, taken: int) -> int:
    """Return the run's number of steps."""
    if torch.cuda.is_available() and not (args.fp16 or args.nla_fp32):
        args.bf16 = True
    args.dist_ckpt_optim_fully_reshardable = True  # so that it resumes under any layout
    lr = LORA_LR if job.adapters else LR
    set_defaults(args, micro_batch_size=MICRO_BATCH_SIZE, lr=lr, log_interval=10)
    batch = _batch_size(args)
    if not args.train_samples:
        left = max(len(job.train.numbers) - _samples_read(args, taken), 0)
        set_defaults(args, train_iters=taken + -(-left // batch))
    steps = args.train_samples // batch if args.train_samples else args.train_iters
    if job.valid:
        set_defaults(args, eval_iters=min(-(-len(job.valid.numbers) // batch), MOST_EVAL_ITERS))
        # A held-out batch is read twice, which costs two thirds of a step.
        interval = max(steps // EVALUATIONS, 4 * min(args.eval_iters, MOST_EVAL_ITERS), 1)
        # Megatron evaluates at the end in any case, and would do it twice.
        set_defaults(args, eval_interval=next(n for n in count(interval) if n > steps or steps % n))
        if args.eval_interval == steps:  # the first of the two would come before the save
            args.eval_interval += 1
    return steps


def _resumed_schedule(args: Namespace, job: Job, step: int) -> Patch:
    """Return what makes Megatron go on at the run's place in its schedule of learning rates."""
    folder = str(iteration_in(Path(args.load), step))
    if args.no_load_optim or not check_is_distributed_checkpoint(folder):
        return contextlib.nullcontext()
    if (saved := load_common_state_dict(folder).get("opt_param_scheduler")) is None:
        say(f"{args.load} was saved without its optimizer, so the run goes on with a new one.")
        args.no_load_optim = True
    length = None
    if not (args.train_samples or args.lr_decay_iters or is_typed(args, "train_iters")):
        # Megatron would take the epoch for steps × today's batch size.
        length = _samples_read(args, step) + (args.train_iters - step) * _batch_size(args)
        if saved and not args.override_opt_param_scheduler:
            length = max(saved["lr_decay_steps"], len(job.train.numbers))
    return resuming_from(saved, length)


def _batch_size(args: Namespace) -> int:
    model_ranks = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
    replicas = args.world_size // (model_ranks * args.context_parallel_size)
    return args.global_batch_size or args.micro_batch_size * replicas


def _samples_read(args: Namespace, step: int) -> int:
    """The steps so far may have had another batch size."""
    if step and (state := iteration_in(Path(args.load), step) / "train_state.pt").is_file():
        return int(torch.load(state)["consumed_train_samples"])
    return step * _batch_size(args)
