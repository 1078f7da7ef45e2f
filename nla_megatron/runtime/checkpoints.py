"""Megatron checkpoints: what we read from them, and what we add."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.errors import InputError
from nla_megatron.formats.atomic import atomic_folder
from nla_megatron.formats.checkpoint_folder import HF_FILES, holds_checkpoint
from nla_megatron.models.families import Flags
from nla_megatron.models.stored import has_own_head, read_config
from nla_megatron.models.weights import is_second_name
from nla_megatron.runtime.shape import shape_flags


def copy_hugging_face_files(source: Path, target: Path) -> None:
    """Copy a model's config and tokenizer, and no weights."""
    for file in source.iterdir():
        wanted = file.suffix in (".json", ".txt", ".model", ".jinja")
        if wanted and not file.name.endswith(".index.json"):
            shutil.copyfile(file, target / file.name)


def keep_hugging_face_files(source: Path, root: Path) -> None:
    """Make the checkpoint at `root` complete without the model that it started from."""
    # With no finished checkpoint, what is there is left from a killed run, maybe of another model.
    if not ((root / HF_FILES).exists() and holds_checkpoint(root)):
        with atomic_folder(root / HF_FILES, overwrite=True) as folder:
            copy_hugging_face_files(source, folder)
            if has_own_head(source):  # which the config may deny, and only the weights showed
                read_config(source).save_pretrained(folder)


def saved_flags(iteration: Path) -> Flags:
    """Return the flags that shape the model in a checkpoint."""
    flags = shape_flags(_saved_args(iteration))
    padded = flags.pop("padded_vocab_size")
    return flags | {"vocab_size": flags["vocab_size"] or padded}


def tokenizer_name(iteration: Path) -> str | None:
    args = _saved_args(iteration)
    return args["tokenizer_model"] if args["tokenizer_type"] == "HuggingFaceTokenizer" else None


def stored_dtype(iteration: Path) -> torch.dtype:
    return _saved_args(iteration)["params_dtype"]


def load_weights(chunks: Sequence[Any], iteration: Path, *, blocks: int, skip: str | None) -> None:
    """Fill `chunks`, but for the tensor `skip`, from a checkpoint of at least as many `blocks`."""
    from megatron.core import dist_checkpointing

    from nla_megatron.models.pieces import shards, stacks_layers

    wanted = [
        shard for shard in shards(chunks) if shard.key != skip and not is_second_name(shard.key)
    ]
    one_stack = not hasattr(chunks[0], "encoder")  # an encoder-decoder is never cut
    for shard in wanted:
        if stacks_layers(shard) and one_stack:
            shard.global_shape = (blocks, *shard.global_shape[1:])
            shard.axis_fragmentations = (blocks, *shard.axis_fragmentations[1:])
    targets = [shard.data for shard in wanted]
    request = {"tensors": {str(index): shard for index, shard in enumerate(wanted)}}
    loaded = dist_checkpointing.load(request, str(iteration), validate_access_integrity=False)
    for index, target in enumerate(targets):
        target.copy_(loaded["tensors"][str(index)])


def _saved_args(iteration: Path) -> dict[str, Any]:
    prepare_machine()
    from megatron.core.dist_checkpointing import load_common_state_dict

    if (args := load_common_state_dict(str(iteration)).get("args")) is None:
        raise InputError(f"{iteration} does not record the flags that it was trained with.")
    return vars(args)
