"""The flags that join Megatron's own, and the Megatron flags that cannot go with them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nla_megatron.data.checkpoint_folder import holds_checkpoint, tracked
from nla_megatron.errors import InputError
from nla_megatron.flags import add_lora_arguments, add_sidecar_arguments, lora_from, overrides_from
from nla_megatron.models.megatron_args import flag_of, is_default
from nla_megatron.training.job import JobSettings

DEFAULT_SPLIT = "98,2"

_CUDA_GRAPHS = "a replayed graph would keep the vectors of the step that it captured"
_REGROUPS = "it regroups samples and drops their vectors; `train` packs sequences without it"
_OWN_DATA = "it selects one of Megatron's data formats; `train` packs NLA data without it"
_CP_ORDER = "it deals out positions in another order than the vectors follow"
_STREAMS = "it has several residual streams, so there is no one place to write a vector"

UNSUPPORTED = {
    "mtp_num_layers": "multi-token prediction embeds shifted tokens again, without their vectors",
    "overlap_moe_expert_parallel_comm": "combined 1F1B calls the model's parts past the hooks",
    "cuda_graph_impl": _CUDA_GRAPHS,
    "enable_cuda_graph": _CUDA_GRAPHS,
    "external_cuda_graph": _CUDA_GRAPHS,
    "sequence_packing_scheduler": _REGROUPS,
    "dynamic_context_parallel": _REGROUPS,
    "hybrid_context_parallel": _REGROUPS,
    "use_varlen_dataset": _OWN_DATA,
    "sft": _OWN_DATA,
    "dataloader_inter_document_masking": _OWN_DATA,
    "linear_cp_layout": _CP_ORDER,
    "attention_cp_layout": _CP_ORDER,
    "tensor_parallel_num_sequence_shards": _CP_ORDER,
    "enable_mhc_connections": _STREAMS,
    "wide_residual_num_streams": _STREAMS,
    "moe_shortcut_connection": "it fuses pairs of layers, which hides a block's output",
    "init_model_with_meta_device": "weights are loaded as soon as the model is built",
    "data_path": "the data comes from --nla-data",
    "train_data_path": "the data comes from --nla-data",
    "phase_transition_iterations": "the data comes from --nla-data, in one phase",
    "valid_data_path": "the held-out data comes from --nla-valid-data",
    "train_full_dataset": "the data repeats without end; `train` defaults to one epoch",
    "ddp_average_in_collective": "it rules out --calculate-per-token-loss, which is always on",
    "full_validation": "evaluation runs --eval-iters whole batches",
}
"""Each would skip or misplace a vector, or be ignored, with no error of its own."""

_OWN_GRADIENTS = "it shards the layers' weights in a way that adapters do not follow"
UNSUPPORTED_WITH_LORA = {
    "use_megatron_fsdp": _OWN_GRADIENTS,
    "use_torch_fsdp2": _OWN_GRADIENTS,
    "use_transformer_engine_op_fuser": "it runs the MLP's layers past their adapters",
    "multi_latent_attention": "its attention has other layers than q, k and v",
    "moe_router_enable_expert_bias": "it changes the base, which a LoRA checkpoint leaves out",
    "ckpt_format": "adapters are saved as torch_dist",
}


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("activation injection (nla-megatron)")
    group.add_argument("--nla-inject", action="store_true", help="put vectors at their markers")
    group.add_argument("--nla-data", metavar="PATH", help="activations, prompts and responses")
    group.add_argument(
        "--nla-valid-data",
        metavar="PATH",
        help="held-out data (default: the last rows of --nla-data, by --split, when evaluating)",
    )
    group.add_argument(
        "--nla-hf-model",
        metavar="MODEL",
        help="start from this model's architecture, tokenizer and weights",
    )
    group.add_argument(
        "--nla-role",
        choices=["av", "ar"],
        help="train a verbalizer or a reconstructor (default: as the data's sidecar says)",
    )
    group.add_argument("--nla-freeze-embeddings", action="store_true")
    add_sidecar_arguments(group)
    add_lora_arguments(group)


def job_settings(args: Namespace) -> JobSettings:
    holds_out = args.eval_iters and (args.split or args.eval_interval)
    names_tokenizer = args.tokenizer_type in (None, "HuggingFaceTokenizer")
    return JobSettings(
        data=args.nla_data,
        valid_data=args.nla_valid_data,
        split=(args.split or DEFAULT_SPLIT) if holds_out else None,
        model=args.nla_hf_model,
        resumed=next(filter(holds_checkpoint, [args.load, args.pretrained_checkpoint]), None),
        continues=step_to_resume(args) is not None,
        overrides=overrides_from(args),
        tokenizer=args.tokenizer_model if names_tokenizer else None,
        width=args.hidden_size,
        vocab_size=args.vocab_size,
        max_length=args.seq_length,
        frozen_embeddings=args.nla_freeze_embeddings,
        lora=lora_from(args),
        adapter_base=args.nla_adapter_base,
        seed=args.seed,
    )


def step_to_resume(args: Namespace) -> int | None:
    """Return the steps that the run in `--load` has taken, unless only its weights are wanted."""
    if args.finetune or not holds_checkpoint(args.load):
        return None
    number = tracked(Path(args.load)).name.removeprefix("iter_")  # or "release"
    return args.ckpt_step or (int(number) if number.isdigit() else None)


def refuse_unsupported(args: Namespace) -> None:
    _refuse(args, UNSUPPORTED, "--nla-inject")
    if "/" in (getattr(args, "hybrid_layer_pattern", None) or ""):
        reason = UNSUPPORTED["mtp_num_layers"]
        raise InputError(f"--hybrid-layer-pattern cannot have a '/' with --nla-inject: {reason}.")
    if args.dataloader_type == "external":
        raise InputError("--dataloader-type external cannot go with --nla-inject. Drop it.")


def refuse_unsupported_with_lora(args: Namespace) -> None:
    _refuse(args, UNSUPPORTED_WITH_LORA, "LoRA")


def _refuse(args: Namespace, reasons: dict[str, str], feature: str) -> None:
    for name, reason in reasons.items():
        if getattr(args, name, None) and not is_default(args, name):
            raise InputError(f"{flag_of(name)} cannot go with {feature}: {reason}. Drop it.")


def refuse_strays(args: Namespace) -> None:
    """Our other flags do nothing without `--nla-inject`, which would be easy to miss."""
    for name in vars(args):
        if name.startswith("nla_") and not is_default(args, name):
            raise InputError(f"{flag_of(name)} has no effect without --nla-inject. Add that flag.")
