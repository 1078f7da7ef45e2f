"""A model with its weights, from either format."""

from collections.abc import Sequence
from typing import Any

from nla_megatron.compat.types import Model
from nla_megatron.console import silenced
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.builder import Blueprint, build_model
from nla_megatron.models.lora_settings import ADAPTERS, Lora
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.megatron_checkpoints import load_checkpoint
from nla_megatron.weights.model_source import ModelSource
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
    model = build_model(Blueprint(architecture, layout, injection, lora=lora, flags=flags))
    with silenced():
        load_weights([model], source, architecture)
    return model


def load_weights(chunks: Sequence[Model], source: ModelSource, architecture: Architecture) -> None:
    """Fill `chunks`, built as `architecture`. New adapters and a new value head stay as is."""
    from nla_megatron.weights.safetensors_io import import_weights

    if source.base and source.adapter:
        load_weights(chunks, source.base, architecture)
        source.adapter.merge_into(chunks, architecture)
        return
    new_head = architecture.has_value_head and not source.architecture.has_value_head
    skip = (f"{ADAPTERS}.", *[OUTPUT] * new_head)
    if source.checkpoint:
        blocks = source.architecture.blocks
        load_checkpoint(chunks, source.checkpoint, blocks=blocks, skip=skip)
    else:
        assert source.hf_folder is not None
        import_weights(chunks, source.hf_folder, architecture, skip=skip)
