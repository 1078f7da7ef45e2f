"""Joining a job to Megatron's `pretrain()`: its flags, its model, its data and its checkpoints."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megatron.core.datasets.utils import Split

from nla_megatron.compat.pretrain_seams import Call
from nla_megatron.compat.types import Model
from nla_megatron.console import is_first_rank, say
from nla_megatron.data.checkpoint_folder import holds_checkpoint
from nla_megatron.data.sidecar_files import own_sidecar, save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.builder import Blueprint, complete
from nla_megatron.models.layer_specs import choose_layers
from nla_megatron.models.megatron_args import fit_to_architecture, set_defaults
from nla_megatron.training.evaluation import let_figures_reach_wandb
from nla_megatron.training.job import Job
from nla_megatron.training.run_folder import TRAIN_RECORD, write_record
from nla_megatron.training.sample_stream import SampleStream
from nla_megatron.training.training_flags import check_experts, refuse_unsupported_with_lora
from nla_megatron.weights.loading import load_weights
from nla_megatron.weights.lora_checkpoint import record_adapters
from nla_megatron.weights.megatron_checkpoints import naming_failures


def fit_to_job(args: Namespace, job: Job) -> None:
    """Set the Megatron flags that follow from the job."""
    if job.source and job.architecture:
        fit_to_architecture(args, job.architecture, job.source.name)
        if job.architecture.family:
            set_defaults(args, hidden_dropout=0.0, attention_dropout=0.0)
    if job.adapters:
        refuse_unsupported_with_lora(args)
    if job.tokenizer_name and args.tokenizer_type is None:
        args.tokenizer_type, args.tokenizer_model = "HuggingFaceTokenizer", job.tokenizer_name
    check_experts(args.num_experts, args)
    multiple = 2 * args.context_parallel_size * args.tensor_model_parallel_size
    set_defaults(args, seq_length=-(-job.longest // multiple) * multiple)
    learned = args.position_embedding_type == "learned_absolute"
    if learned and job.longest > (args.max_position_embeddings or job.longest):
        raise InputError(
            f"the longest row has {job.longest} tokens, but the model has only "
            f"{args.max_position_embeddings} positions. Shorten the rows."
        )
    if job.valid is None:
        args.eval_iters = 0
    # Megatron's default averages each rank's own mean. Only responses carry loss, so that would
    # weigh a token by what shares its micro-batch or its context-parallel shard.
    args.calculate_per_token_loss = True
    args.create_attention_mask_in_dataloader = False
    args.dataloader_type = "single"  # our stream already does what "cyclic" asks for
    let_figures_reach_wandb(args)


def attach(job: Job, args: Namespace, call: Call) -> None:
    """Give the arguments of `pretrain()` the job's model hooks and its data."""
    architecture = Architecture.of_run(vars(args))
    blueprint = Blueprint(
        architecture,
        injection=job.injection,
        frozen_embeddings=job.frozen_embeddings,
        lora=job.adapters.lora if job.adapters else None,
    )
    prepare = partial(_prepare_chunks, job, blueprint)
    if provider := call.get("model_provider"):
        if architecture.traits.tanh_gelu:
            raise InputError(
                "this model needs layers that a script's own model_provider does not build. "
                "Use `-m nla_megatron train`."
            )
        call["model_provider"] = lambda *given, **named: prepare([provider(*given, **named)])[0]
    else:
        model_config = call["cfg_container"].model
        choose_layers(model_config, architecture.traits)
        model_config.pre_wrap_hooks.append(prepare)

    def datasets(sizes: Sequence[int], vp_stage: int | None = None) -> tuple[Any, Any, None]:
        scale = job.injection.injection_scale if job.injection else None
        stream = partial(SampleStream, seq_length=args.seq_length, scale=scale, seed=args.seed)
        batch = evaluation_batch(args) if job.counts_valid_once else None
        valid = job.valid and stream(job.valid, Split.valid, batch=batch)
        return stream(job.train, Split.train, cuts=job.cuts), valid, None

    # Every rank reads the data, so each has the plan with no broadcast, on any pipeline stage.
    vars(datasets)["is_distributed"] = True
    call["train_valid_test_dataset_provider"] = datasets


def evaluation_batch(args: Namespace) -> int:
    return args.eval_global_batch_size or args.global_batch_size


def _prepare_chunks(job: Job, blueprint: Blueprint, chunks: list[Model]) -> list[Any]:
    for chunk in chunks:
        complete(chunk, blueprint)
    if job.weights:
        assert job.architecture
        load_weights(chunks, job.weights, job.architecture)
        say(f"loaded the weights of {job.weights.name}")
    return chunks


@contextlib.contextmanager
def saving_sidecar(job: Job, root: Path) -> Iterator[None]:
    """Surround a save, so that any checkpoint in `root` has the sidecar that it was trained by."""

    def describe() -> None:
        write_record(root / TRAIN_RECORD, job.record)
        save_sidecar(job.sidecar, root)

    with naming_failures(root, root):
        if is_first_rank():
            root.mkdir(parents=True, exist_ok=True)
            if job.source:
                job.source.keep_files(root)
            record_adapters(job.adapters, root)
            if not (holds_checkpoint(root) and own_sidecar(root)):
                describe()
        yield
        if is_first_rank():
            describe()
