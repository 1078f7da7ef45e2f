"""The flags that join Megatron's own, and the Megatron flags that cannot go with them."""

from argparse import ArgumentParser, Namespace
from typing import Any

from nla_megatron.errors import InputError
from nla_megatron.flags import add_lora_arguments, add_sidecar_arguments, number
from nla_megatron.models.megatron_args import changed_flags, flag_of
from nla_megatron.runtime.layout import Layout

LR, LORA_LR = 1e-5, 1e-4
MICRO_BATCH_SIZE = 8
MOST_EVAL_ITERS = 20

USUAL = {
    "--save DIR": "the run's folder. The same command resumes it",
    "--train-iters N": "steps (one epoch)",
    "--lr X": f"({LR:g}, or {LORA_LR:g} with LoRA)",
    "--lr-decay-style STYLE": "constant, linear, cosine and others",
    "--lr-warmup-iters N": None,
    "--micro-batch-size N": f"rows in one pass ({MICRO_BATCH_SIZE})",
    "--global-batch-size N": "rows in one step (one micro-batch for each copy of the model)",
    "--seq-length N": "(the longest row)",
    "--seed N": None,
    "--eval-interval N": "steps between evaluations (about a tenth of the run)",
    "--eval-iters N": f"batches in each (up to {MOST_EVAL_ITERS}, and all rows at the end)",
    "--save-interval N": "steps between checkpoints, each of which is kept",
    "--tensor-model-parallel-size N": None,
    "--pipeline-model-parallel-size N": None,
    "--context-parallel-size N": None,
    "--sequence-parallel": None,
    "--use-distributed-optimizer": "share the optimizer's state out among the copies",
    "--tensorboard-dir DIR": None,
    "--wandb-project NAME": None,
}
"""Megatron's flags that `--help` shows, with what is different about them here."""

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
        help="held-out data (its _held_out file, or else its last rows, by --split)",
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
    group.add_argument(
        "--nla-cut-explanations",
        type=number(int, 1),
        metavar="N",
        help="cut half of a reconstructor's explanations at a random length, from N tokens up",
    )
    add_sidecar_arguments(group)
    add_lora_arguments(group)


def short_help(parser: ArgumentParser) -> ArgumentParser:
    """Return a parser to show in its place, with our flags and the usual few of Megatron's."""
    short = ArgumentParser(parser.prog, parser.usage, parser.description, add_help=False)
    for group in parser._action_groups:
        if "nla-megatron" in (group.title or "") or group is parser._optionals:
            shown = short.add_argument_group(group.title)
            for action in group._group_actions:
                if action.dest.startswith(("nla_", "help")):
                    shown._add_action(action)
    usual = short.add_argument_group("the usual few of Megatron's flags (--help-all has the rest)")
    for flag, note in USUAL.items():
        name, _, value = flag.partition(" ")
        form: dict[str, Any] = {"metavar": value} if value else {"action": "store_true"}
        usual.add_argument(name, help=note, **form)
    return short


def refuse_unsupported(args: Namespace) -> None:
    _refuse(args, UNSUPPORTED, "--nla-inject")
    if "/" in (getattr(args, "hybrid_layer_pattern", None) or ""):
        reason = UNSUPPORTED["mtp_num_layers"]
        raise InputError(f"--hybrid-layer-pattern cannot have a '/' with --nla-inject: {reason}.")
    if args.dataloader_type == "external":
        raise InputError("--dataloader-type external cannot go with --nla-inject. Drop it.")


def refuse_unsupported_with_lora(args: Namespace) -> None:
    _refuse(args, UNSUPPORTED_WITH_LORA, "LoRA")


def check_experts(experts: int | None, layout: Layout | Namespace) -> None:
    if experts and layout.tensor_model_parallel_size > 1 and not layout.sequence_parallel:
        raise InputError("training experts under tensor parallelism needs --sequence-parallel.")


def _refuse(args: Namespace, reasons: dict[str, str], feature: str) -> None:
    for name in changed_flags(args):
        if name in reasons and getattr(args, name):
            raise InputError(f"{flag_of(name)} cannot go with {feature}: {reasons[name]}. Drop it.")


def refuse_strays(args: Namespace) -> None:
    """Our other flags do nothing without `--nla-inject`, which would be easy to miss."""
    for name in args.typed_flags:
        if name.startswith("nla_"):
            raise InputError(f"{flag_of(name)} has no effect without --nla-inject. Add that flag.")
