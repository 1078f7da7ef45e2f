"""A model with its weights, from either format: alone, or as a view of a base that others share."""

import functools
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from nla_megatron.compat.types import Model
from nla_megatron.console import silenced
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.builder import Blueprint, build_model
from nla_megatron.models.lora_settings import ADAPTERS, Lora
from nla_megatron.models.megatron_args import split_like
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.megatron_checkpoints import load_checkpoint
from nla_megatron.weights.model_source import ModelSource
from nla_megatron.weights.shared_base import SharedBase
from nla_megatron.weights.unmerged import attach, can_stay_unmerged
from nla_megatron.weights.weight_map import OUTPUT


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
    blueprint = Blueprint(architecture, layout, injection, lora=lora, flags=flags)
    if source.shared:
        return _load_view(source, source.shared, blueprint)
    model = build_model(blueprint)
    with silenced():
        load_weights([model], source, architecture)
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
        load_weights([model], source.root, architecture, base.addresses())
        if adapters := source.adapters:
            attach(functools.reduce(lambda low, high: high.on(low), adapters), model, architecture)
    base.adopt(model, architecture, layout)
    torch.cuda.empty_cache()  # an engine sizes its cache by the memory that is free
    return model


def _base_folder(source: ModelSource) -> Path | None:
    """Return the folder of the weights that `source` could share.

    A checksum would not do: it reads samples, and could miss the few tensors that a fine-tune
    changed.
    """
    root = source.root
    fits = all(can_stay_unmerged(adapter, root.architecture) for adapter in source.adapters)
    folder = root.checkpoint or root.hf_folder
    if root.architecture.is_encoder_decoder or not (folder and fits):
        return None
    return folder.resolve()
