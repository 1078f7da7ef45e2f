"""Writing a model as a Megatron checkpoint, a Hugging Face folder or a PEFT adapter."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.data.atomic import atomic_folder
from nla_megatron.data.checkpoint_folder import HF_FILES, TRACKER
from nla_megatron.data.report_file import Report
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.errors import InputError
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.megatron_args import megatron_args
from nla_megatron.prompts.markers import complete_sidecar
from nla_megatron.prompts.tokenizing import load_tokenizer
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank, join_ranks
from nla_megatron.weights import megatron_checkpoints
from nla_megatron.weights.hugging_face_folder import read_config
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_card import write_card
from nla_megatron.weights.model_source import ModelSource
from nla_megatron.weights.peft_export import write_peft
from nla_megatron.weights.portable_files import write_config, write_tokenizer
from nla_megatron.weights.weight_map import EMBEDDING, OUTPUT

type Tensors = Iterator[tuple[str, Tensor]]


def convert(
    source: ModelSource,
    output: Path,
    layout: Layout,
    sidecar: Sidecar | None,
    *,
    merge: bool = False,
    report: Report | None = None,
) -> str:
    """Write `source` in the other format, and say which that is.

    An adapter is written as PEFT's, or with `merge` as a Hugging Face model. The weights keep
    their own precision, unless `layout` names one. A `report` goes into the model card.
    """
    if source.hf_folder is None:
        raise InputError(
            f"{source.name} did not start from a Hugging Face model, so there is no config to "
            f"export it under. Put one, and its tokenizer, in its folder {HF_FILES}/."
        )
    if merge and not source.adapter:
        raise InputError(f"{source.name} is not an adapter, so there is nothing to --merge.")
    exports = bool(source.checkpoint or source.adapter)
    if report and not exports:
        raise InputError("a Megatron checkpoint has no model card for a report. Drop --report.")
    if report:
        report.check_is_about(source.name, source.checksum)
    sidecar = _sidecar_to_write(source, sidecar)
    join_ranks()
    if source.adapter and not merge:
        by_first_rank(lambda: _write_adapter(source, output, sidecar, report))
        return "a PEFT adapter"

    layout = replace(layout, dtype=layout.dtype or _stored_dtype(source.root))
    with _shared_folder(output) as folder:
        model = load_model(source, layout, nla_only_weights=True)
        if exports:
            write_hugging_face(model, source, folder)
        else:
            _write_megatron(model, source, layout, folder)
        if sidecar and dist.get_rank() == 0:
            save_sidecar(sidecar, folder)
        if exports and dist.get_rank() == 0:
            write_card(folder, source.architecture, sidecar, report=report)
    return "a Hugging Face model" if exports else "a checkpoint"


def _stored_dtype(source: ModelSource) -> torch.dtype:
    from nla_megatron.weights.safetensors_io import stored_dtype

    if source.checkpoint:
        return megatron_checkpoints.stored_dtype(source.checkpoint)
    assert source.hf_folder is not None
    return stored_dtype(source.hf_folder, source.architecture)


def _write_adapter(
    source: ModelSource, output: Path, sidecar: Sidecar | None, report: Report | None
) -> None:
    with atomic_folder(output) as folder:
        write_peft(source, folder)
        _write_tokenizer(source, folder)
        if sidecar:
            save_sidecar(sidecar, folder)
        write_card(folder, source.architecture, sidecar, base=source.root, report=report)


def _sidecar_to_write(source: ModelSource, sidecar: Sidecar | None) -> Sidecar | None:
    """Complete a sidecar from the model's shape, which it may not contradict."""
    shape = source.architecture
    known: dict[str, Any] = {"d_model": shape.width, "role": "av"}
    if shape.has_value_head:
        known["role"] = "ar"
        if not (sidecar and sidecar.layers):
            known["extract_layer"] = shape.blocks - 1
    elif sidecar is None:
        return None
    sidecar = sidecar or Sidecar()
    for name, value in known.items():
        if (given := getattr(sidecar, name)) not in (None, value):
            raise InputError(
                f"the sidecar or a flag gives {name} as {given}, but {source.name} has {value}. "
                "Drop it, or name this model's own sidecar."
            )
    if sidecar.injection_char and not sidecar.marker:  # other tools need the ids written out
        sidecar = complete_sidecar(source.tokenizer, sidecar)
    # A data set's sidecar that leaves the mode open stays one, so that loading still asks for it.
    undecided = sidecar.kind == "dataset" and sidecar.mode is None and not shape.has_value_head
    return replace(sidecar, **known, kind="dataset" if undecided else "model")


def write_hugging_face(model: Model, source: ModelSource, folder: Path) -> None:
    """Write the weights that `model` has now, with its `source`'s files. All ranks call this."""
    from nla_megatron.weights.pieces import gather_whole, pieces
    from nla_megatron.weights.safetensors_io import export_weights

    tensors = gather_whole(pieces([model]))
    if dist.get_rank() != 0:
        list(tensors)  # sends this rank's pieces
        return
    assert source.hf_folder is not None
    architecture = source.architecture
    if architecture.is_encoder_decoder:
        tensors, architecture = _with_plain_head(tensors, architecture)
    export_weights(tensors, folder, architecture)
    megatron_checkpoints.copy_hugging_face_files(source.hf_folder, folder)
    config = read_config(source.hf_folder)
    config.tie_word_embeddings &= not source.untied_by_adapter
    write_config(config, architecture, model.config.params_dtype, folder)
    _write_tokenizer(source, folder)


def _write_tokenizer(source: ModelSource, folder: Path) -> None:
    assert source.hf_folder is not None
    try:
        tokenizer = source.tokenizer if source.adapter else load_tokenizer(source.hf_folder)
    except InputError:
        return  # weights convert without one
    if tokenizer.is_fast:
        write_tokenizer(tokenizer, folder)


def _with_plain_head(tensors: Tensors, architecture: Architecture) -> tuple[Tensors, Architecture]:
    """Return a T5 whose head is tied and scaled, or neither: transformers 4 knows no other."""
    scale = architecture.traits.output_scale
    untied = architecture.flags["untie_embeddings_and_output_weights"]
    if untied == (scale is None):
        return tensors, architecture

    def rewritten() -> Tensors:
        for name, whole in tensors:
            yield name, whole * scale if name == OUTPUT and scale else whole
            if name == EMBEDDING and not untied:
                yield OUTPUT, whole

    flags = architecture.flags | {"untie_embeddings_and_output_weights": True}
    traits = replace(architecture.traits, output_scale=None)
    return rewritten(), replace(architecture, flags=flags, traits=traits)


def _write_megatron(model: Model, source: ModelSource, layout: Layout, folder: Path) -> None:
    from megatron.core import dist_checkpointing

    release = folder / "release"
    release.mkdir(exist_ok=True)
    dist.barrier()
    metadata = {"dp_cp_group": model.pg_collection.dp_cp}
    args = megatron_args(
        source.architecture, layout, perform_initialization=False, nla_only_weights=True
    )
    args.rank = 0  # what is not sharded must be the same on every rank
    state = {"args": args, "checkpoint_version": 3.0, "iteration": 0}
    state["model"] = model.sharded_state_dict(metadata=metadata)
    dist_checkpointing.save(state, str(release))
    if dist.get_rank() == 0:
        source.keep_files(folder)
        (folder / TRACKER).write_text("release")


@contextlib.contextmanager
def _shared_folder(output: Path) -> Iterator[Path]:
    """All ranks write into one scratch folder, which becomes `output` once all have finished."""
    with contextlib.ExitStack() as stack:
        folder = [str(stack.enter_context(atomic_folder(output))) if dist.get_rank() == 0 else ""]
        dist.broadcast_object_list(folder)
        yield Path(folder[0])
        dist.barrier()
    dist.barrier()
