"""A model with its weights, from either format: alone, or as a view of a base that others share."""

import functools
import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from nla_megatron.compat.devices import share_gpus_if_needed
from nla_megatron.compat.types import Model
from nla_megatron.console import say, silenced
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.builder import Blueprint, build_model
from nla_megatron.models.fp8 import layout_for_fp8, to_fp8
from nla_megatron.models.lora_settings import ADAPTERS, Lora
from nla_megatron.models.megatron_args import split_like
from nla_megatron.models.sizes import parameters_of
from nla_megatron.models.turns import Turns
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.memory import free_gpu_memory
from nla_megatron.runtime.ranks import join_ranks
from nla_megatron.weights.megatron_checkpoints import load_checkpoint
from nla_megatron.weights.model_source import ModelSource
from nla_megatron.weights.shared_base import SharedBase
from nla_megatron.weights.unmerged import attach, can_stay_unmerged
from nla_megatron.weights.weight_map import OUTPUT

WORKING_MEMORY = 4 * 2**30
"""The least that is left beside the weights, for a K/V cache and activations."""


def load_model(
    source: ModelSource,
    layout: Layout,
    injection: Sidecar | None = None,
    *,
    up_to: int | None = None,
    lora: Lora | None = None,
    **flags: Any,
) -> Model:
    """Return this rank's stage of the model, in eval mode. The arguments are a `Blueprint`'s.

    With `up_to`, only blocks 0 to `up_to` are built, as in `Architecture.up_to`.
    """
    architecture = source.architecture if up_to is None else source.architecture.up_to(up_to)
    flags["perform_initialization"] = False
    if source.fp8:
        layout = layout_for_fp8(layout, architecture)
    blueprint = Blueprint(architecture, layout, injection, lora=lora, flags=flags)
    if source.shared:
        return _load_view(source, source.shared, blueprint)
    model = build_model(blueprint)
    with silenced():
        load_weights([model], source, architecture)
    if source.fp8:
        to_fp8(model)
    return model


def share_bases[*Sources](*sources: *Sources) -> tuple[*Sources]:
    """Return `sources`, of which those on the same base will hold one copy of its weights.

    Each stands for one model that is to be loaded, or is None. One that is alone on its base is
    returned as it is, and so merges its adapters.
    """
    given: tuple[Any, ...] = sources
    folders = [source and _base_folder(source) for source in given]
    bases = {folder: SharedBase() for folder, n in Counter(folders).items() if folder and n > 1}
    views = (
        replace(source, shared=bases[folder]) if folder in bases else source
        for source, folder in zip(given, folders, strict=True)
    )
    return cast("tuple[*Sources]", tuple(views))


def fit_together[*Sources](layout: Layout, *sources: *Sources) -> tuple[*Sources]:
    """`share_bases`, for models that are only run. If they would still not fit, they take turns."""
    shared: tuple[Any, ...] = share_bases(*sources)
    if layout.tensor_model_parallel_size * layout.pipeline_model_parallel_size > 1:
        return cast("tuple[*Sources]", shared)
    sizes: dict[object, float] = {}
    for index, source in enumerate(shared):
        if source:
            size = parameters_of(source.architecture) * layout.params_dtype.itemsize
            holder = source.shared or index
            sizes[holder] = max(sizes.get(holder, 0), size / (1 + source.fp8))
    if len(sizes) > 1 and (needed := sum(sizes.values())) > (room := _room_for_weights()):
        say(
            f"the models' weights take {needed / 2**30:.0f} GiB, and the GPU has room for "
            f"{max(room, 0) / 2**30:.0f}. They take turns, and the idle ones wait in host memory."
        )
        base = SharedBase(Turns())
        shared = tuple(replace(s, shared=base) if s and _can_be_a_view(s) else s for s in shared)
    return cast("tuple[*Sources]", shared)


def load_weights(
    chunks: Sequence[Model],
    source: ModelSource,
    architecture: Architecture,
    loaded: Container[int] = (),
) -> None:
    """Fill `chunks`, built as `architecture`.

    New adapters and a new value head stay as they are, and so do tensors at the addresses `loaded`.
    """
    from nla_megatron.weights.safetensors_io import import_weights

    if source.base and source.adapter:
        load_weights(chunks, source.base, architecture)
        source.adapter.merge_into(chunks, architecture)
        return
    new_head = architecture.has_value_head and not source.architecture.has_value_head
    new = (f"{ADAPTERS}.", *[OUTPUT] * new_head)

    def skips(name: str, tensor: Tensor) -> bool:
        return name.startswith(new) or tensor.untyped_storage().data_ptr() in loaded

    if source.checkpoint:
        blocks = source.architecture.blocks
        load_checkpoint(chunks, source.checkpoint, blocks=blocks, skips=skips)
    else:
        assert source.hf_folder is not None
        import_weights(chunks, source.hf_folder, architecture, skips=skips)


def _load_view(source: ModelSource, base: SharedBase, blueprint: Blueprint) -> Model:
    architecture, layout = blueprint.architecture, blueprint.layout
    flags = split_like(source.root.architecture, architecture, layout) | dict(blueprint.flags)
    model = build_model(replace(blueprint, hollow=True, flags=flags))
    base.lend(model, architecture, layout)
    with silenced():
        if base.turns:
            base.turns.vacate()
            load_weights([model], source, architecture)
        else:
            load_weights([model], source.root, architecture, base.addresses())
            if adapters := source.adapters:
                together = functools.reduce(lambda low, high: high.on(low), adapters)
                attach(together, model, architecture)
    base.adopt(model, architecture, layout)
    return model


def _can_be_a_view(source: ModelSource) -> bool:
    return not (source.fp8 or source.architecture.is_encoder_decoder)


def _room_for_weights() -> float:
    if not torch.cuda.is_available():
        return math.inf
    join_ranks()  # which chooses this rank's GPU
    return free_gpu_memory() / share_gpus_if_needed() - WORKING_MEMORY


def _base_folder(source: ModelSource) -> Path | None:
    """Return the folder of the weights that `source` could share.

    A checksum would not do: it reads samples, and could miss the few tensors that a fine-tune
    changed.
    """
    root = source.root
    fits = all(can_stay_unmerged(adapter, root.architecture) for adapter in source.adapters)
    folder = root.checkpoint or root.hf_folder
    if not (_can_be_a_view(source) and folder and fits):
        return None
    return folder.resolve()
