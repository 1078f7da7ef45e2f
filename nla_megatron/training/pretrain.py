"""The built-in pretrain script: Megatron's flags, and its `pretrain()` on a job."""

import os
from argparse import Namespace
from typing import Any

import torch
from megatron import training
from megatron.core.enums import ModelType
from megatron.training import arguments, global_vars
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.losses import build_loss_func
from megatron.training.training import update_seqlen_stats_from_cu_seqlens

from nla_megatron.compat.accumulation import accumulate_without_apex
from nla_megatron.compat.optimizer_seams import fuse_steps_without_apex
from nla_megatron.compat.repairs import compile_only_what_runs
from nla_megatron.errors import InputError
from nla_megatron.flag_files import FlagFileParser
from nla_megatron.flags import number
from nla_megatron.models.causal_attention import CausalAttention
from nla_megatron.models.megatron_args import checking_flags, fit_to_machine, set_defaults, typed_in
from nla_megatron.runtime.alarm import SAVE_MINUTES
from nla_megatron.runtime.layout import check_world_size
from nla_megatron.runtime.ranks import join_ranks
from nla_megatron.training import pretrain_plugin
from nla_megatron.training.attach import fit_to_job
from nla_megatron.training.forward_step import ForwardStep
from nla_megatron.training.job import Job
from nla_megatron.training.objectives import Objective, Reconstruction, next_token
from nla_megatron.training.training_flags import refuse_unsupported, short_help


def parse(argv: list[str], command: str, description: str | None) -> Namespace:
    """Parse all of Megatron's flags and ours, and refuse those that cannot work."""
    pretrain_plugin.install()
    parser = FlagFileParser(
        prog=f"nla-megatron {command}",
        usage="%(prog)s [@FILE_OF_FLAGS] [flags]",
        description=description,
        allow_abbrev=False,
        fromfile_prefix_chars="@",
    )
    parser.add_argument("--help-all", action="help", help="show all of Megatron's flags too")
    arguments.add_megatron_arguments(parser)
    group = parser.add_argument_group("the built-in script (nla-megatron)")
    group.add_argument("--nla-no-packing", action="store_true", help="pad rows to --seq-length")
    group.add_argument(
        "--nla-no-prompt-sharing", action="store_true", help="compute the prompt for each row"
    )
    group.add_argument("--nla-fp32", action="store_true", help="on a GPU, the default is --bf16")
    group.add_argument("--nla-verbose", action="store_true", help="print all that Megatron says")
    group.add_argument(
        "--nla-save-minutes",
        type=float,
        default=SAVE_MINUTES,
        metavar="N",
        help="without --save-interval, save this often, and keep the latest (%(default)s)",
    )
    group.add_argument(
        "--nla-minutes",
        type=number(float),
        metavar="N",
        help="end after so long if --train-iters takes longer, and fit the schedule to that",
    )

    if {"-h", "--help"} & set(argv):
        short_help(parser).print_help()
        parser.exit()
    args = parser.parse_args(argv)
    args.typed_flags, args.nla_inject = typed_in(parser, argv), True
    args.rank, args.world_size = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
    args._is_global_batch_size_explicitly_specified = args.global_batch_size is not None
    refuse_unsupported(args)
    check_world_size(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.context_parallel_size,
    )
    if not (args.use_torch_fsdp2 or args.use_megatron_fsdp):  # these keep their own gradients
        accumulate_without_apex()
        fuse_steps_without_apex()
    compile_only_what_runs()
    fit_to_machine(args)
    return args


def run_pretrain(args: Namespace, job: Job, callbacks: Any = None, around_step: Any = None) -> None:
    """Run `job`. `around_step` may wrap the forward step, or put another in its place."""
    if "RANK" not in os.environ:
        join_ranks()  # Megatron's checks already ask for the rank
    fit_to_job(args, job)
    if not torch.cuda.is_available():
        set_defaults(args, num_workers=0)  # they would compete with the model for cores
    if not (args.hidden_dropout or args.add_bias_linear or args.num_experts):
        # These would compile a plain sum, and an activation that our kernel replaces.
        set_defaults(args, bias_dropout_fusion=False, bias_swiglu_fusion=False)
    with checking_flags():
        arguments.validate_args(args)
        packed = _can_pack(args)
        args.variable_seq_lengths = packed
        config = pretrain_cfg_container_from_args(args)
        config.validate()
    global_vars.set_args(args)
    global_vars.set_run_config(config)

    count_flops = update_seqlen_stats_from_cu_seqlens
    step = ForwardStep(
        _objective(job),
        packed,
        build_loss_func(config),
        count_flops,
        not args.nla_no_prompt_sharing,
    )
    call = {
        "cfg_container": config,
        "model_type": ModelType.encoder_or_decoder,
        "forward_step_func": around_step(step) if around_step else step,
        "callbacks": callbacks,
    }
    pretrain_plugin.install().attach(job, args, call)
    training.pretrain(**call)


def _objective(job: Job) -> Objective:
    if not job.is_reconstructor:
        return next_token
    assert job.sidecar.fve_baseline
    return Reconstruction(job.sidecar.mse_scale, job.sidecar.fve_baseline)


def _can_pack(args: Namespace) -> bool:
    """Packed micro-batches vary in length, which a few of Megatron's features cannot follow."""
    if args.defer_embedding_wgrad_compute:
        raise InputError("--defer-embedding-wgrad-compute needs the head on all tokens. Drop it.")
    gathers_experts = args.num_experts and args.moe_token_dispatcher_type == "allgather"
    if (args.tp_comm_overlap or gathers_experts) and not args.nla_no_packing:
        flag = "--tp-comm-overlap" if args.tp_comm_overlap else "--moe-token-dispatcher-type"
        raise InputError(f"this {flag} needs micro-batches of one length. Add --nla-no-packing.")
    attends_to_packs = args.transformer_impl != "local" or CausalAttention.supports(args)
    if not (attends_to_packs or args.nla_no_packing):
        raise InputError(
            "without Transformer Engine, packing needs plain softmax attention: no --softmax-type. "
            "Add --nla-no-packing."
        )
    return not args.nla_no_packing
